"""TD3 (Fujimoto et al., 2018), as an algorithm of your own that learns from replay.

cd examples && rllib-lite train td3.yaml
"""

import math

import torch
from pydantic import Field

from rllib_lite.algorithms import Network, ReplaySettings


class TD3:
    """A deterministic actor and twin critics, with target smoothing and delayed actor updates."""

    class Settings(ReplaySettings):
        tau: float = Field(0.005, gt=0, le=1)
        """The share of the way that the target networks go after each update of the actor."""
        exploration: float = Field(0.1, gt=0)
        """The standard deviation of the noise that the collectors add to actions."""
        smoothing: float = Field(0.2, ge=0)
        """The standard deviation of the noise on the target actor's actions."""
        policy_delay: int = Field(2, ge=1)
        """The critics are updated so many times for each update of the actor."""

    def __init__(self, settings, learner):
        # All attributes are saved with every checkpoint, and restored on resuming.
        self.settings = settings
        self.policy = learner.policy
        self.updates = 0
        self.actor = Network.of_policy(learner)
        self.critics = Network.critics(learner, hidden=(256, 256))
        self.actor_target = self.actor.target()
        self.critic_targets = self.critics.target()

    def update(self, experience, iteration):
        """Make the updates that are due from the replay buffer, and return the last metrics."""
        metrics = {}
        for steps in experience.minibatches(gamma=self.settings.gamma):
            metrics["critic_loss"] = self.update_critics(steps)
            self.updates += 1
            if self.updates % self.settings.policy_delay == 0:
                metrics["value"] = self.update_actor(steps)
        if self.updates:  # The collectors sample round the actor's outputs with this deviation.
            self.policy.distribution.log_std.data.fill_(math.log(self.settings.exploration))
        return metrics

    def update_critics(self, steps):
        """Regress both critics on the reward plus the lower target value. Returns the loss."""
        with torch.no_grad():
            noise = (self.settings.smoothing * torch.randn_like(steps.units)).clamp(-0.5, 0.5)
            next_action = self.actor_target(steps.next_obs).clamp(-1, 1)
            next_action = (next_action + noise).clamp(-1, 1)
            next_value = self.critic_targets(steps.next_obs, next_action).amin(0)
            target = steps.reward + steps.discount * next_value
        # `steps.units` is the action that was taken, scaled to lie from -1 to 1.
        loss = (self.critics(steps.obs, steps.units) - target).square().mean()
        self.critics.descend(loss, self.settings.learning_rate)
        return loss

    def update_actor(self, steps):
        """Raise the first critic's value of the actor's actions, and move the target networks."""
        outputs = self.actor(steps.obs)
        action = outputs.clamp(-1, 1)
        value = self.critics(steps.obs, action, frozen=True)[0].mean()
        # Actions are clipped where the paper has tanh, so a penalty holds the outputs near them.
        overshoot_penalty = (outputs - action).square().mean()
        self.actor.descend(overshoot_penalty - value, self.settings.learning_rate)
        self.actor_target.follow(self.actor, self.settings.tau)
        self.critic_targets.follow(self.critics, self.settings.tau)
        return value
