"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016), with n-step returns."""

import torch
from torch import Tensor
from torch.nn import functional

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network, tables_for
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.config.algorithms import DQNSettings


class DQN:
    Settings = DQNSettings

    def __init__(self, settings: DQNSettings, learner: Learner) -> None:
        self.settings, self.learner = settings, learner
        self.values = Network.of_policy(learner)
        self.target = self.values.target()
        self.at_once = None
        if tables := tables_for("dqn", learner, self.values, self.target):
            from rllib_lite.algorithms.backends.at_once import dqn_at_once  # Imports Numba.

            self.at_once = dqn_at_once(settings, learner, tables)

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        settings = self.settings
        left = max(1 - experience.steps / settings.epsilon_steps, 0)
        share = self.learner.control.distribution.get_buffer("random_share")
        # It is 1 in a new policy, and 0 in one that has its weights from another run.
        falling = min(settings.epsilon + left * (1 - settings.epsilon), float(share))
        share.fill_(epsilon := max(falling, settings.epsilon))
        gamma, n_step = settings.gamma, settings.n_step
        if self.at_once:
            metrics = self.at_once(experience.draws(gamma=gamma, n_step=n_step))
        else:
            minibatches = experience.minibatches(gamma=gamma, n_step=n_step)
            metrics = repeat(self._step, minibatches, self.learner, self._copy_if_due)
        return metrics | {"epsilon": epsilon}

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        with torch.no_grad():  # The policy chooses the next action, and the target values it.
            choices = self.learner.control.masked(self.values(steps.next_obs), steps.next_obs)
            next_value = self.target(steps.next_obs).gather(1, choices.argmax(1, keepdim=True))
            target = torch.addcmul(steps.reward, steps.discount, next_value[:, 0])
        value = (self.values(steps.obs) * steps.units).sum(1)
        loss = functional.smooth_l1_loss(value, target)
        self.values.descend(loss, self.settings.learning_rate, self.settings.max_grad_norm)
        return {"loss": loss, "value": value}

    def _copy_if_due(self) -> None:
        if self.values.updates % self.settings.target_every == 0:
            self.target.follow(self.values)
