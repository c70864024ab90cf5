"""An algorithm of a user's own: advantage actor-critic (Mnih et al., 2016). From this folder:

rllib-lite train a2c.yaml
"""

from collections.abc import Mapping

import torch
from pydantic import Field
from torch import Tensor

from rllib_lite.algorithms import AlgorithmSettings, Experience, Learner, Prediction, gae


class A2C:
    """One gradient step on each batch, with n-step returns as the critic's targets."""

    class Settings(AlgorithmSettings):
        learning_rate: float = Field(7e-4, gt=0)
        """RMSprop's step size."""
        gamma: float = Field(0.99, ge=0, le=1)
        """The discount."""
        value_coef: float = Field(0.5, ge=0)
        """Weight of the critic's squared error."""
        entropy_coef: float = Field(0.0, ge=0)
        """Weight of the entropy bonus."""
        max_grad_norm: float = Field(0.5, gt=0)
        """Gradients are scaled down to this norm."""

    def __init__(self, settings: Settings, learner: Learner) -> None:
        self.settings = settings
        self.learner = learner
        # As an attribute, it is saved with every checkpoint and restored on resuming.
        self.optimizer = torch.optim.RMSprop(
            learner.policy.parameters(), settings.learning_rate, eps=1e-5
        )

    def update(self, experience: Experience, iteration: int) -> dict[str, float]:
        """Improve the policy from the latest batch, and return this iteration's metrics."""
        settings = self.settings
        learner = self.learner
        steps = learner.prepare(experience.latest())

        # So scaled, a return is about as large as one reward, which a small critic learns quickly.
        rewards = steps.batch.steps["reward"] * (1 - settings.gamma)
        # With lambda at 1, the targets are the n-step returns to the end of each row.
        advantages, returns = gae(
            steps.batch, rewards, steps.values, steps.final_values, settings.gamma, lam=1.0
        )
        advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        steps = steps.with_columns(gain=advantages, target=returns)  # For `loss` to read.

        metrics: dict[str, float] = {}
        for minibatch in learner.minibatches(steps):  # Without a size, all steps are one minibatch.
            metrics = learner.backward(self.loss, minibatch, self.optimizer, settings.max_grad_norm)
            self.optimizer.step()
        return metrics

    def loss(self, prediction: Prediction, columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each step's loss and its terms. The learner averages them, and reports every term."""
        policy_loss = -prediction.log_probs * columns["gain"]
        value_loss = (prediction.values - columns["target"]).square()
        entropy_bonus = self.settings.entropy_coef * prediction.entropy
        return {
            "loss": policy_loss + self.settings.value_coef * value_loss - entropy_bonus,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": prediction.entropy,
        }
