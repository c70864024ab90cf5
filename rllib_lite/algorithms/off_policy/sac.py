"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018).

The policy is a Gaussian squashed by tanh, so the critics see its actions from -1 to 1.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.reward_scaling import RewardStatistics, RewardTransform
from rllib_lite.config.sections.algorithms import SACSettings
from rllib_lite.policies.exploring import Squashed
from rllib_lite.policies.policy import Policy


class SAC:
    """Trains twin critics, the actor and the temperature from the replay buffer."""

    Settings = SACSettings

    def __init__(self, settings: SACSettings, learner: Learner[Policy]) -> None:
        self.settings = settings
        self.learner = learner
        self.actor = Network.of_policy(learner)
        self.critics = Network.critics(learner, settings.critic_hidden)
        self.targets = self.critics.target()
        self.log_temperature = nn.ParameterList(
            [torch.tensor(math.log(settings.initial_temperature))]
        )
        self.temperature_optimizer = FlatAdam(self.log_temperature)
        self.rewards = RewardStatistics()

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        """Make the updates that are due, and end the random actions with the first of them."""
        settings = self.settings
        transform = RewardTransform()
        if settings.normalize_rewards:
            experience, transform = experience.with_scaled_rewards(self.rewards, settings.gamma)
        if experience.updates:  # Until now, actions were uniformly random.
            self._distribution.random_share.zero_()
        return transform.in_users_units(self._make_updates(experience))

    def _make_updates(self, experience: StoredSteps) -> dict[str, float]:
        minibatches = experience.minibatches(gamma=self.settings.gamma)
        return repeat(self._step, minibatches, self.learner)

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        """One update each of the critics, the actor and the temperature."""
        # On a CPU, kernels/sac.py replaces this method, but never that of a subclass. Change both.
        # test_the_kernel_makes_the_plain_updates, in tests/algorithms, holds them equal.
        rate = self.settings.learning_rate

        # The critics: regression on the reward plus the soft value of the next state.
        with torch.no_grad():
            temperature = self.log_temperature[0].exp()
            next_action, next_log_prob = self._distribution.sample(self.actor(steps.next_obs))
            next_q = self.targets(steps.next_obs, next_action).amin(0)
            next_value = next_q - temperature * next_log_prob
            target = steps.reward + steps.discount * next_value
        critic_loss = (self.critics(steps.obs, steps.units) - target).square().mean()
        self.critics.descend(critic_loss, rate)
        self.targets.follow(self.critics, self.settings.tau)

        # The actor: maximise the lower critic's value plus the entropy, by reparameterisation.
        action, log_prob = self._distribution.sample(self.actor(steps.obs))
        value = self.critics(steps.obs, action, frozen=True).min(0).values.mean()
        entropy = -log_prob.mean()
        actor_loss = -(value + temperature * entropy)
        self.actor.descend(actor_loss, rate)

        # The temperature: its loss is log(temperature) * (entropy - target entropy), whose gradient
        # is written directly.
        self.temperature_optimizer.gradient.copy_(entropy.detach() - self._target_entropy)
        self.temperature_optimizer.step(rate)
        return {
            "critic_loss": critic_loss,
            "actor_loss": actor_loss,
            "value": value,
            "entropy": entropy,
            "temperature": temperature,
        }

    @property
    def _target_entropy(self) -> float:
        """The configured target, or else minus the number of the action's dimensions."""
        if self.settings.target_entropy is not None:
            return self.settings.target_entropy
        return -self._distribution.size / 2  # A dimension has two outputs: mean and log std.

    @property
    def _distribution(self) -> Squashed:
        return cast(Squashed, self.learner.policy.distribution)
