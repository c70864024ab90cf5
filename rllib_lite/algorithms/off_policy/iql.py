"""Implicit Q-learning (Kostrikov et al., 2021): cloning in which better actions weigh more.

No action is ever valued that is not in the data. Advantages are divided by their standard
deviation, where the paper scales each data set's rewards by hand.
"""

import math

import torch
from torch import Tensor

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.bc import BC
from rllib_lite.algorithms.off_policy.networks import Network
from rllib_lite.algorithms.off_policy.replay import StoredSteps, Transitions
from rllib_lite.algorithms.off_policy.updates import repeat
from rllib_lite.algorithms.reward_scaling import RewardStatistics, RewardTransform
from rllib_lite.config.sections.algorithms import IQLSettings
from rllib_lite.policies.policy import Policy

_MAX_WEIGHT = 100
"""The cap on an action's exponentiated advantage, so that no single step rules a minibatch."""


class IQL(BC):
    """Trains a state value, twin critics and the actor, all from logged transitions."""

    Settings = IQLSettings
    settings: IQLSettings

    def __init__(self, settings: IQLSettings, learner: Learner[Policy]) -> None:
        super().__init__(settings, learner)
        self.critics = Network.critics(learner, settings.critic_hidden)
        self.targets = self.critics.target()
        self.value = Network.critics(learner, settings.critic_hidden, count=1, of_actions=False)
        self.rewards = RewardStatistics()

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        """Train on this iteration's minibatches, and then measure the held-out loss."""
        settings = self.settings
        transform = RewardTransform()
        if settings.normalize_rewards:
            experience, transform = experience.with_scaled_rewards(self.rewards, settings.gamma)
        metrics = repeat(self._step, experience.minibatches(gamma=settings.gamma), self.learner)
        return transform.in_users_units(metrics) | self._held_out_loss(experience)

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        """One update each of the state value, the critics and the actor."""
        settings = self.settings
        rate = settings.learning_rate

        # The state value: expectile regression on the lower of the target critics.
        value = self.value(steps.obs)[0]
        target_q = self.targets(steps.obs, steps.units).amin(0)
        advantage = target_q - value
        expectile_weight = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        value_loss = (expectile_weight * advantage.square()).mean()
        self.value.descend(value_loss, rate)

        # The critics: regression on the reward plus the next state's value.
        with torch.no_grad():
            next_value = self.value(steps.next_obs)[0]
            target = steps.reward + steps.discount * next_value
        critic_loss = (self.critics(steps.obs, steps.units) - target).square().mean()
        self.critics.descend(critic_loss, rate)
        self.targets.follow(self.critics, settings.tau)

        # The actor: cloning, weighted by the exponentiated advantage. The weights sum to 1.
        with torch.no_grad():
            exponent = settings.sharpness * advantage / (advantage.std(correction=0) + 1e-8)
            weight = exponent.clamp(max=math.log(_MAX_WEIGHT)).softmax(0)
        loss = weight @ self._negative_log_probs(steps)
        self.actor.descend(loss, rate)
        return {"loss": loss, "critic_loss": critic_loss, "value_loss": value_loss, "value": value}
