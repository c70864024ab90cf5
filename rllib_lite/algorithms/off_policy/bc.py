"""Behaviour cloning: make the logged actions as likely as can be.

This is for a network on observations. `algorithms/token_cloning.py` is for a language model.
"""

import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.config.sections.algorithms import BCSettings, OfflineSettings
from rllib_lite.policies.policy import Policy


class BC:
    """Supervised learning of the logged actions. Rewards play no part."""

    Settings: type[OfflineSettings] = BCSettings

    def __init__(self, settings: OfflineSettings, learner: Learner[Policy]) -> None:
        self.settings = settings
        self.learner = learner
        self.actor = Network.of_policy(learner)

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        """Train on this iteration's minibatches, and then measure the held-out loss."""
        metrics = repeat(self._step, experience.minibatches(), self.learner)
        return metrics | self._held_out_loss(experience)

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        loss = self._negative_log_probs(steps).mean()
        self.actor.descend(loss, self.settings.learning_rate)
        return {"loss": loss}

    def _negative_log_probs(self, steps: Transitions) -> Tensor:
        """The negative log-probability of each logged action."""
        policy = self.learner.policy
        outputs = policy.masked(self.actor(steps.obs), steps.obs)
        log_probs, _ = policy.distribution.assess(outputs, steps.action)
        return -log_probs

    @torch.no_grad()
    def _held_out_loss(self, experience: StoredSteps) -> dict[str, float]:
        """The mean loss of a held-out step as a metric, or no metric if none is held out."""
        losses = [self._negative_log_probs(steps) for steps in experience.held_out()]
        if not losses:
            return {}
        return {"held_out_loss": float(torch.cat(losses).mean())}
