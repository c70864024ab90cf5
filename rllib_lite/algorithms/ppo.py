"""Proximal policy optimisation (Schulman et al., 2017).

GRPO and the other group estimators are this algorithm with other advantages and no critic.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.algorithms.advantages import critic_free_advantages, gae, standardize
from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.base import Experience
from rllib_lite.algorithms.learner import Learner, mean_terms
from rllib_lite.algorithms.losses import approximate_kl, clipped_surrogate, step_weights
from rllib_lite.algorithms.reward_scaling import ReturnScaler, RewardStatistics, terminating_steps
from rllib_lite.algorithms.samples import Columns, Prediction, Steps
from rllib_lite.algorithms.sharded_adam import adam_for
from rllib_lite.config.sections.algorithms import PPOSettings
from rllib_lite.data.batch import Batch

_KL_MARGIN = 1.5
"""An iteration's updates stop once the KL divergence is above this many times `target_kl`."""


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
        """Whether the loss depends on the entropy. If not, a back end may skip its gradient."""
        return bool(self.entropy_coef)

    def __call__(self, prediction: Prediction, columns: Columns) -> Columns:
        """Each step's loss, and the terms that are reported as metrics."""
        log_probs, entropy, values = prediction
        value_targets = columns.get("target", values)  # Without a critic, this loss is zero.
        value_loss = (values - value_targets).square()
        log_ratio = log_probs - columns["log_prob"]
        ratio = self.ratio(log_ratio, columns)
        policy_loss = clipped_surrogate(ratio, columns["advantage"], self.clip_low, self.clip_high)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        is_clipped = (ratio < 1 - self.clip_low) | (ratio > 1 + self.clip_high)
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio.detach()),
            "clip_fraction": is_clipped.float(),
        }

    def ratio(self, log_ratio: Tensor, columns: Columns) -> Tensor:
        """The probability ratio of each step, of the present policy to the old one."""
        return log_ratio.exp()


class SequenceLoss(ClippedLoss):
    """GSPO (Zheng et al., 2025): an episode's tokens come in one piece, and share one ratio."""

    def ratio(self, log_ratio: Tensor, columns: Columns) -> Tensor:
        """For each token, the geometric mean of the ratios in its episode."""
        _, episode, lengths = columns["episode"].unique(return_inverse=True, return_counts=True)
        detached = log_ratio.detach()
        episode_sums = detached.new_zeros(len(lengths)).index_add_(0, episode, detached)
        episode_means = episode_sums / lengths
        # The value is the episode's, and the gradient goes to each token.
        return (episode_means[episode] + log_ratio - detached).exp()


class PPO:
    """Epochs of minibatch updates of the clipped loss, on each batch as it is collected."""

    Settings = PPOSettings

    def __init__(self, settings: PPOSettings, learner: Learner) -> None:
        self.settings = settings
        self.learner = learner
        self.optimizer = adam_for(learner.policy)
        self.reward_statistics = RewardStatistics()
        self.rewards = ReturnScaler(
            settings.gamma, learner.device, are_centred=settings.center_rewards
        )

    def update(self, experience: Experience, iteration: int) -> dict[str, float]:
        """Estimate the advantages of the latest batch, and descend the clipped loss on it."""
        settings = self.settings
        scheduled = settings.scheduled_values(iteration, self.learner.iterations)
        warmup = min(iteration / (settings.warmup_iterations or 1), 1)
        learning_rate = scheduled["learning_rate"] * warmup

        steps = self._prepare(experience.latest())
        if not steps.batch.num_steps:
            return {"updates": 0, "learning_rate": learning_rate}
        steps, metrics = self._with_advantages(steps)
        if self.learner.is_off_policy:
            steps, staleness = self._with_importance_correction(steps)
            metrics["staleness"] = staleness

        loss_class = SequenceLoss if settings.ratio == "sequence" else ClippedLoss
        loss = loss_class(
            clip_low=scheduled["clip_low"],
            clip_high=scheduled["clip_high"],
            value_coef=settings.value_coef,
            entropy_coef=scheduled["entropy_coef"],
        )
        # Where all rewards tie there is no gradient, but Adam's momentum would move the weights.
        advantages = steps.samples.columns["advantage"]
        has_gradient = settings.has_critic or loss.entropy_coef != 0 or bool(advantages.any())
        rules = Descent(
            size=settings.minibatch_size,
            epochs=settings.epochs,
            rate=learning_rate if has_gradient else 0.0,
            max_grad_norm=settings.max_grad_norm,
            max_kl=_KL_MARGIN * settings.target_kl if settings.target_kl else None,
        )
        history = self._descend(loss, steps, rules)

        metrics |= mean_terms(history)
        return metrics | {"updates": len(history), "learning_rate": learning_rate}

    def _prepare(self, batch: Batch) -> Steps:
        """The steps of `batch`, with the critic's values. MAPPO takes those from another critic."""
        return self.learner.prepare(batch)

    def _descend(self, loss: ClippedLoss, steps: Steps, rules: Descent) -> list[dict[str, float]]:
        """Make all updates of an iteration, and return the terms of each."""
        return self.learner.descend(loss, steps, self.optimizer, rules)

    @torch.no_grad()
    def _with_advantages(self, steps: Steps) -> tuple[Steps, dict[str, float]]:
        """Add each step's weight, advantage and value target. Also returns the critic's metrics."""
        settings = self.settings
        batch = steps.batch
        steps = steps.with_columns(weight=step_weights(batch, settings.loss_average))
        if not settings.has_critic:
            return steps.with_columns(advantage=critic_free_advantages(batch, settings)), {}

        rewards = self._rewards_of(batch)
        advantages, targets = gae(
            batch, rewards, steps.values, steps.final_values, settings.gamma, settings.gae_lambda
        )
        metrics = {}
        target_variance = _variance(targets)
        if target_variance:
            metrics["explained_variance"] = 1 - _variance(advantages) / target_variance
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
            transform = self.reward_statistics.transform(self.settings.gamma)
            shift_only = transform._replace(scale=1.0)  # `self.rewards` does the scaling.
            centred = shift_only.apply(rewards.cpu().numpy(), terminating_steps(batch))
            rewards = torch.from_numpy(centred).to(rewards.device)
        return self.rewards.scale(batch, rewards)

    def _with_importance_correction(self, steps: Steps) -> tuple[Steps, float]:
        """Decoupled PPO, for a batch that another policy collected (Hilton et al., 2022).

        The ratio is clipped round the present policy, and each advantage is multiplied by the
        importance weight of the present policy over the collecting one. Also returns the KL
        divergence between the two.
        """
        columns = steps.samples.columns
        present_log_probs = self.learner.log_probs(steps)
        log_ratio = present_log_probs - columns["log_prob"]
        importance = log_ratio.exp().clamp(max=self.settings.max_importance)
        advantages = columns["advantage"] * importance
        staleness = float(approximate_kl(log_ratio).mean())
        return steps.with_columns(log_prob=present_log_probs, advantage=advantages), staleness


def _variance(values: Tensor) -> float:
    return float(values.double().var(correction=0))
