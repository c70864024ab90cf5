"""Proximal policy optimisation (Schulman et al., 2017).

GRPO and the other group estimators are this algorithm with other advantages and no critic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.algorithms.advantages import critic_free_advantages, gae, standardize
from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.base import Experience
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.losses import approximate_kl, clipped_surrogate, step_weights
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.reward_scaling import ReturnScaler, RewardStatistics, terminating_steps
from rllib_lite.algorithms.samples import Columns, Prediction, Steps
from rllib_lite.config.sections.algorithms import PPOSettings
from rllib_lite.data.batch import Batch


@dataclass(frozen=True)
class ClippedLoss:
    """The clipped surrogate, plus the critic's squared error, less a bonus for entropy."""

    # On a CPU, kernels/ppo.py replaces this loss, but never that of a subclass. Change both.
    # test_the_kernel_computes_the_plain_loss, in tests/algorithms, holds them equal.

    clip_low: float
    clip_high: float
    value_coef: float
    entropy_coef: float

    @property
    def needs_entropy_gradient(self) -> bool:
        return bool(self.entropy_coef)

    def __call__(self, prediction: Prediction, columns: Columns) -> Columns:
        log_probs, entropy, values = prediction
        value_loss = (values - columns.get("target", values)).square()
        log_ratio = log_probs - columns["log_prob"]
        ratio = self.ratio(log_ratio, columns)
        policy_loss = clipped_surrogate(ratio, columns["advantage"], self.clip_low, self.clip_high)
        return {
            "loss": policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio.detach()),
            "clip_fraction": ((ratio < 1 - self.clip_low) | (ratio > 1 + self.clip_high)).float(),
        }

    def ratio(self, log_ratio: Tensor, columns: Columns) -> Tensor:
        return log_ratio.exp()


class SequenceLoss(ClippedLoss):
    """GSPO (Zheng et al., 2025). An episode's tokens come together, and share one ratio."""

    def ratio(self, log_ratio: Tensor, columns: Columns) -> Tensor:
        _, episode, lengths = columns["episode"].unique(return_inverse=True, return_counts=True)
        fixed = log_ratio.detach()
        means = fixed.new_zeros(len(lengths)).index_add_(0, episode, fixed) / lengths
        # The value is the episode's, and the gradient goes to each token.
        return (means[episode] + log_ratio - fixed).exp()


class PPO:
    Settings = PPOSettings

    def __init__(self, settings: PPOSettings, learner: Learner) -> None:
        self.settings, self.learner = settings, learner
        self.optimizer = FlatAdam(learner.policy)
        self.reward_statistics = RewardStatistics()
        self.rewards = ReturnScaler(
            settings.gamma, learner.device, are_centred=settings.center_rewards
        )

    def update(self, experience: Experience, iteration: int) -> dict[str, float]:
        settings, learner = self.settings, self.learner
        now = settings.scheduled_values(iteration, learner.iterations)
        rate = now["learning_rate"] * min(iteration / (settings.warmup_iterations or 1), 1)
        kind = SequenceLoss if settings.ratio == "sequence" else ClippedLoss
        loss = kind(now["clip_low"], now["clip_high"], settings.value_coef, now["entropy_coef"])
        steps = learner.prepare(experience.latest())
        if not steps.batch.num_steps:
            return {"updates": 0, "learning_rate": rate}
        steps, metrics = self._with_advantages(steps)
        if learner.is_off_policy:
            steps, metrics["staleness"] = self._with_importance_correction(steps)

        # Where all rewards tie there is no gradient, but Adam's momentum would move the weights.
        has_signal = settings.has_critic or steps.samples.columns["advantage"].any()
        step_size = rate if has_signal or now["entropy_coef"] else 0.0
        max_kl = settings.target_kl and 1.5 * settings.target_kl
        rules = Descent(
            settings.minibatch_size, settings.epochs, step_size, settings.max_grad_norm, max_kl
        )
        history = learner.descend(loss, steps, self.optimizer, rules)
        for name in history[0] if history else ():
            metrics[name] = sum(terms[name] for terms in history) / len(history)
        return metrics | {"updates": len(history), "learning_rate": rate}

    @torch.no_grad()
    def _with_advantages(self, steps: Steps) -> tuple[Steps, dict[str, float]]:
        settings, batch, metrics = self.settings, steps.batch, {}
        steps = steps.with_columns(weight=step_weights(batch, settings.loss_average))
        if not settings.has_critic:
            return steps.with_columns(advantage=critic_free_advantages(batch, settings)), {}
        rewards = self._rewards_of(batch)
        advantages, targets = gae(
            batch, rewards, steps.values, steps.final_values, settings.gamma, settings.gae_lambda
        )
        if variance := _variance(targets):
            metrics["explained_variance"] = 1 - _variance(advantages) / variance
        if settings.normalize_advantages and batch.num_steps > 1:
            advantages = standardize(advantages)
        return steps.with_columns(advantage=advantages, target=targets), metrics

    def _rewards_of(self, batch: Batch) -> Tensor:
        """The rewards that the critic learns from, [steps]."""
        rewards = batch.steps["reward"]
        if not self.settings.normalize_rewards:
            return rewards
        if self.settings.center_rewards:
            self.reward_statistics.add(batch)
            transform = self.reward_statistics.transform(self.settings.gamma)._replace(scale=1.0)
            centred = transform.apply(rewards.cpu().numpy(), terminating_steps(batch))
            rewards = torch.from_numpy(centred).to(rewards.device)
        return self.rewards.scale(batch, rewards)

    def _with_importance_correction(self, steps: Steps) -> tuple[Steps, float]:
        """The decoupled loss, for a batch of other probabilities (Hilton et al., 2022).

        The ratio is clipped round the present policy, and each step counts as much more as that
        policy is likelier to take it. Also returns the KL divergence between the two.
        """
        present, columns = self.learner.log_probs(steps), steps.samples.columns
        log_ratio = present - columns["log_prob"]
        advantages = columns["advantage"] * log_ratio.exp().clamp(max=self.settings.max_importance)
        staleness = float(approximate_kl(log_ratio).mean())
        return steps.with_columns(log_prob=present, advantage=advantages), staleness


def _variance(values: Tensor) -> float:
    return float(values.double().var(correction=0))
