"""The pieces of PPO's loss: the clipped surrogate, a KL estimate, and each step's weight.

Every advantage estimator uses the same ones.
"""

import torch
from torch import Tensor

from rllib_lite.data.batch import Batch
from rllib_lite.data.groups import Groups


def clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A) for each step (Schulman et al., 2017)."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.minimum(unclipped, clipped)


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r for each step's ratio r: unbiased for KL(old, new), and never negative."""
    return log_ratio.expm1() - log_ratio


def step_weights(batch: Batch, average: str) -> Tensor:
    """Each step's weight in the loss, [steps]. It is 0 outside the loss mask.

    If `average` is "step", every step has the weight 1. Otherwise a step has 1 over its episode's
    length, so that all episodes count the same.
    """
    mask = batch.steps["loss_mask"].float()
    if average == "step":
        return mask
    groups = Groups.of(batch)
    episode_lengths = groups.per_episode(batch.sum_per_row(mask))
    per_row = torch.from_numpy(episode_lengths[groups.episode_of_row]).to(mask)
    return mask / batch.per_step(per_row).clamp(min=1)
