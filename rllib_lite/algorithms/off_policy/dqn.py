"""Deep Q-learning (Mnih et al., 2015), double (van Hasselt et al., 2016), with n-step returns.

The policy's outputs are the Q-values, and the collectors act on them epsilon-greedily.
"""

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
    """Trains the Q-network, `values`, against `target`, a copy of it that is renewed at times."""

    Settings = DQNSettings

    def __init__(self, settings: DQNSettings, learner: Learner[Policy]) -> None:
        self.settings = settings
        self.learner = learner
        self.values = Network.of_policy(learner)
        self.target = self.values.target()
        self.rewards = RewardStatistics()

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        """Lower epsilon, and make the updates that are due from the replay buffer."""
        settings = self.settings
        transform = RewardTransform()
        if settings.normalize_rewards:
            experience, transform = experience.with_scaled_rewards(self.rewards, settings.gamma)
        rate = settings.scheduled_values(iteration, self.learner.iterations)["learning_rate"]
        epsilon = self._decay_epsilon(experience.steps)
        metrics = transform.in_users_units(self._make_updates(experience, rate))
        return metrics | {"epsilon": epsilon, "learning_rate": rate}

    def _decay_epsilon(self, steps_collected: int) -> float:
        """Set and return the share of random actions, which falls linearly from 1 to `epsilon`."""
        final_epsilon = self.settings.epsilon
        decay_left = max(1 - steps_collected / self.settings.epsilon_steps, 0)
        scheduled = final_epsilon + decay_left * (1 - final_epsilon)
        # The share is 1 in a new policy. It is 0 in one that has its weights from another run,
        # which so starts at the final epsilon.
        random_share = self.learner.policy.distribution.get_buffer("random_share")
        epsilon = max(min(scheduled, float(random_share)), final_epsilon)
        random_share.fill_(epsilon)
        return epsilon

    def _make_updates(self, experience: StoredSteps, rate: float) -> dict[str, float]:
        minibatches = experience.minibatches(gamma=self.settings.gamma, n_step=self.settings.n_step)
        step = partial(self._step, rate=rate)
        return repeat(step, minibatches, self.learner, after=self._copy_if_due)

    def _step(self, steps: Transitions, rate: float) -> dict[str, Tensor]:
        """One update of the Q-network, with the learning rate `rate`."""
        # On a CPU, kernels/dqn.py replaces this method, but never that of a subclass. Change both.
        # test_the_kernel_makes_the_plain_updates, in tests/algorithms, holds them equal.

        # Double Q-learning: the online network chooses the next action, and the target values it.
        with torch.no_grad():
            next_q = self.learner.policy.masked(self.values(steps.next_obs), steps.next_obs)
            next_action = next_q.argmax(1, keepdim=True)
            next_value = self.target(steps.next_obs).gather(1, next_action)[:, 0]
            target = torch.addcmul(steps.reward, steps.discount, next_value)  # r + discount * Q'

        value = (self.values(steps.obs) * steps.units).sum(1)  # `units` is the one-hot action.
        if self.settings.huber_delta:
            loss = functional.huber_loss(value, target, delta=self.settings.huber_delta)
        else:
            loss = functional.mse_loss(value, target) / 2
        self.values.descend(loss, rate, self.settings.max_grad_norm)
        return {"loss": loss, "value": value}

    def _copy_if_due(self) -> None:
        """Copy the weights to the target network after every `target_every` updates."""
        if self.values.updates % self.settings.target_every == 0:
            self.target.follow(self.values)
