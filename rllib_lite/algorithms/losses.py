"""The clipped loss that every estimator shares, and how steps are weighed in it."""

import torch
from torch import Tensor

from rllib_lite.data.batch import Batch
from rllib_lite.data.groups import Groups


def clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A) for each step (Schulman et al., 2017)."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r for each step: unbiased for KL(old, new), and never negative."""
    return log_ratio.expm1() - log_ratio


def step_weights(batch: Batch, average: str) -> Tensor:
    """Each step's weight, [steps]: 1, or 1 / its episode's length; 0 outside the loss mask."""
    mask = batch.steps["loss_mask"].float()
    if average == "step":
        return mask
    groups = Groups.of(batch)
    lengths = groups.per_episode(batch.sum_per_row(mask))[groups.episode_of_row]
    return mask / batch.per_step(torch.from_numpy(lengths).to(mask)).clamp(min=1)
