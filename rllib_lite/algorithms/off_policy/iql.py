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

_MOST_WEIGHT = 100


class IQL(BC):
    Settings = IQLSettings
    settings: IQLSettings

    def __init__(self, settings: IQLSettings, learner: Learner[Policy]) -> None:
        super().__init__(settings, learner)
        self.critics = Network.critics(learner, settings.critic_hidden)
        self.targets = self.critics.target()
        self.value = Network.critics(learner, settings.critic_hidden, 1, of_actions=False)
        self.rewards = RewardStatistics()

    def update(self, experience: StoredSteps, iteration: int) -> dict[str, float]:
        settings = self.settings
        transform = RewardTransform()
        if settings.normalize_rewards:
            experience, transform = experience.with_scaled_rewards(self.rewards, settings.gamma)
        metrics = repeat(self._step, experience.minibatches(gamma=settings.gamma), self.learner)
        return transform.in_users_units(metrics) | self._held_out_loss(experience)

    def _step(self, steps: Transitions) -> dict[str, Tensor]:
        settings, rate = self.settings, self.settings.learning_rate
        value = self.value(steps.obs)[0]
        advantage = self.targets(steps.obs, steps.units).amin(0) - value
        lean = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        value_loss = (lean * advantage.square()).mean()
        self.value.descend(value_loss, rate)

        with torch.no_grad():
            target = steps.reward + steps.discount * self.value(steps.next_obs)[0]
            exponent = settings.sharpness * advantage / (advantage.std(correction=0) + 1e-8)
            weight = exponent.clamp(max=math.log(_MOST_WEIGHT)).softmax(0)
        critic_loss = (self.critics(steps.obs, steps.units) - target).square().mean()
        self.critics.descend(critic_loss, rate)
        self.targets.follow(self.critics, settings.tau)

        loss = weight @ self._surprise(steps)
        self.actor.descend(loss, rate)
        return {"loss": loss, "critic_loss": critic_loss, "value_loss": value_loss, "value": value}
