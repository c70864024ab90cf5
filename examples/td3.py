"""TD3 (Fujimoto et al., 2018), as an algorithm of your own that learns from replay.

cd examples && rllib-lite train td3.yaml
"""

import math

import torch
from pydantic import Field

from rllib_lite.algorithms import Network, ReplaySettings


class TD3:
    class Settings(ReplaySettings):
        tau: float = Field(0.005, gt=0, le=1)
        exploration: float = Field(0.1, gt=0)
        smoothing: float = Field(0.2, ge=0)
        policy_delay: int = Field(2, ge=1)

    def __init__(self, settings, learner):
        self.settings, self.policy, self.updates = settings, learner.policy, 0
        self.actor, self.critics = Network.of_policy(learner), Network.critics(learner, (256, 256))
        self.actor_target, self.critic_targets = self.actor.target(), self.critics.target()

    def update(self, experience, iteration):
        metrics = {}
        for steps in experience.minibatches(gamma=self.settings.gamma):
            metrics["critic_loss"] = self.update_critics(steps)
            self.updates += 1
            if self.updates % self.settings.policy_delay == 0:
                metrics["value"] = self.update_actor(steps)
        if self.updates:  # The collectors add noise of this spread to the actor's outputs.
            self.policy.distribution.log_std.data.fill_(math.log(self.settings.exploration))
        return metrics

    def update_critics(self, steps):
        with torch.no_grad():
            noise = (self.settings.smoothing * torch.randn_like(steps.units)).clamp(-0.5, 0.5)
            action = (self.actor_target(steps.next_obs).clamp(-1, 1) + noise).clamp(-1, 1)
            value = self.critic_targets(steps.next_obs, action).amin(0)
            target = steps.reward + steps.discount * value
        loss = (self.critics(steps.obs, steps.units) - target).square().mean()
        self.critics.descend(loss, self.settings.learning_rate)
        return loss

    def update_actor(self, steps):
        # Actions are clipped to -1 and 1, where the paper has tanh, so a penalty holds them near.
        outputs = self.actor(steps.obs)
        action = outputs.clamp(-1, 1)
        value = self.critics(steps.obs, action, frozen=True)[0].mean()
        self.actor.descend((outputs - action).square().mean() - value, self.settings.learning_rate)
        self.actor_target.follow(self.actor, self.settings.tau)
        self.critic_targets.follow(self.critics, self.settings.tau)
        return value
