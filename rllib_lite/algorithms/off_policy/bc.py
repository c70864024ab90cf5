"""Behaviour cloning: make the logged actions as likely as can be."""

import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.config.sections.algorithms import BCSettings, OfflineSettings
from rllib_lite.policies.policy import Policy


class BC:
    Settings: type[OfflineSettings] = BCSettings

    def __init__(self, settings: OfflineSettings, learner: Learner[Policy]) -> None:
        self.settings, self.learner = settings, learner
        self.actor = Network.of_policy(learner)

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        metrics = repeat(self._step, experience.minibatches(), self.learner)
        return metrics | self._held_out_loss(experience)

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        loss = self._surprise(steps).mean()
        self.actor.descend(loss, self.settings.learning_rate)
        return {"loss": loss}

    def _surprise(self, steps: Transitions) -> Tensor:
        """The negative log-probability of each logged action."""
        policy = self.learner.policy
        outputs = policy.masked(self.actor(steps.obs), steps.obs)
        return -policy.distribution.assess(outputs, steps.action)[0]

    @torch.no_grad()
    def _held_out_loss(self, experience: StoredSteps) -> dict[str, float]:
        surprises = [*map(self._surprise, experience.held_out())]
        return {"held_out_loss": float(torch.cat(surprises).mean())} if surprises else {}
