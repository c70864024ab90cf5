"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016), with n-step returns."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.algorithms.reward_scaling import RewardStatistics, RewardTransform
from rllib_lite.config.sections.algorithms import DQNSettings
from rllib_lite.policies.policy import Policy


class DQN:
    Settings = DQNSettings

    def __init__(self, settings: DQNSettings, learner: Learner[Policy]) -> None:
        self.settings, self.learner = settings, learner
        self.values = Network.of_policy(learner)
        self.target = self.values.target()
        self.rewards = RewardStatistics()

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        settings = self.settings
        transform = RewardTransform()
        if settings.normalize_rewards:
            experience, transform = experience.with_scaled_rewards(self.rewards, settings.gamma)
        rate = settings.scheduled_values(iteration, self.learner.iterations)["learning_rate"]
        left = max(1 - experience.steps / settings.epsilon_steps, 0)
        share = self.learner.policy.distribution.get_buffer("random_share")
        # It is 1 in a new policy, and 0 in one that has its weights from another run.
        falling = min(settings.epsilon + left * (1 - settings.epsilon), float(share))
        share.fill_(epsilon := max(falling, settings.epsilon))
        metrics = transform.in_users_units(self._make_updates(experience, rate))
        return metrics | {"epsilon": epsilon, "learning_rate": rate}

    def _make_updates(self, experience: StoredSteps, rate: float) -> dict[str, float]:
        minibatches = experience.minibatches(gamma=self.settings.gamma, n_step=self.settings.n_step)
        return repeat(partial(self._step, rate=rate), minibatches, self.learner, self._copy_if_due)

    def _step(self, steps: Transitions, rate: float) -> dict[str, Tensor]:
        # On a CPU, kernels/dqn.py replaces this method, but never that of a subclass. Change both.
        # test_the_kernel_makes_the_plain_updates, in tests/algorithms, holds them equal.
        with torch.no_grad():  # The policy chooses the next action, and the target values it.
            choices = self.learner.policy.masked(self.values(steps.next_obs), steps.next_obs)
            next_value = self.target(steps.next_obs).gather(1, choices.argmax(1, keepdim=True))
            target = torch.addcmul(steps.reward, steps.discount, next_value[:, 0])
        value = (self.values(steps.obs) * steps.units).sum(1)
        if self.settings.huber_delta:
            loss = functional.huber_loss(value, target, delta=self.settings.huber_delta)
        else:
            loss = functional.mse_loss(value, target) / 2
        self.values.descend(loss, rate, self.settings.max_grad_norm)
        return {"loss": loss, "value": value}

    def _copy_if_due(self) -> None:
        if self.values.updates % self.settings.target_every == 0:
            self.target.follow(self.values)
