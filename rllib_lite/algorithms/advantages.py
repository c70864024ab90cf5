"""Advantage estimators: pure functions from a batch to one number per step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rllib_lite.base.import_strings import import_callable
from rllib_lite.config.sections.algorithms import PPOSettings
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.data.groups import Groups
from rllib_lite.errors import InputError

Estimator = Callable[[Batch, PPOSettings], Tensor]
_EPSILON = 1e-6


def discounted_sums(values: Tensor, discount: float, offsets: Tensor) -> Tensor:
    """x[t] = values[t] + discount * x[t + 1] within each row, [steps].

    Each pass doubles how far ahead a step has looked, so a row of L steps takes log2(L) passes.
    """
    sums, carry = values.clone(), torch.full_like(values, discount)
    carry[offsets[1:] - 1] = 0
    reach, longest = 1, int(offsets.diff().max())
    while reach < longest:
        sums[:-reach] += carry[:-reach] * sums[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return sums


def gae(
    batch: Batch, rewards: Tensor, values: Tensor, final_values: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantages and value targets, [steps] (Schulman et al., 2016).

    `final_values`, [rows], is the value of each row's `final_obs`. It is bootstrapped from unless
    the episode terminated there.
    """
    following = values.roll(-1)
    terminated = batch.rows["end"] == End.TERMINATED
    following[batch.offsets[1:] - 1] = torch.where(terminated, 0, final_values)
    errors = rewards + gamma * following - values
    advantages = discounted_sums(errors, gamma * lam, batch.offsets)
    return advantages, advantages + values


def standardize(values: Tensor) -> Tensor:
    std, mean = torch.std_mean(values.double(), correction=0)
    return ((values - mean) / (std + _EPSILON)).float()


class _Returns:
    """Each episode's return beside those of its group."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._groups = batch, (groups := Groups.of(batch))
        rewards = batch.steps["reward"]
        returns = groups.per_episode(batch.sum_per_row(rewards))
        magnitudes = groups.per_episode(batch.sum_per_row(rewards.abs()))
        self.deviation = groups.deviations(returns, magnitudes)
        self.std = groups.std(returns, magnitudes)[groups.group_of_episode]
        self.size = groups.sizes[groups.group_of_episode]

    def per_step(self, values: np.ndarray) -> Tensor:
        per_row = torch.from_numpy(values[self._groups.episode_of_row])
        return self._batch.per_step(per_row.to(self._batch.offsets.device, torch.float32))


def grpo(batch: Batch, config: PPOSettings) -> Tensor:
    """(R - group mean) / group standard deviation (Shao et al., 2024)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation / (returns.std + _EPSILON))


def dr_grpo(batch: Batch, config: PPOSettings) -> Tensor:
    """R - group mean, which does not inflate nearly tied groups (Liu et al., 2025)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation)


def rloo(batch: Batch, config: PPOSettings) -> Tensor:
    """R - the mean of the group's other episodes (Ahmadian et al., 2024)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation * returns.size / np.maximum(returns.size - 1, 1))


def reinforce_plus_plus(batch: Batch, config: PPOSettings) -> Tensor:
    """The discounted reward still to come, standardised over the batch (Hu, 2025)."""
    return standardize(discounted_sums(batch.steps["reward"], config.gamma, batch.offsets))


def reinforce_plus_plus_baseline(batch: Batch, config: PPOSettings) -> Tensor:
    """R - group mean, divided by its standard deviation over the batch's episodes (Hu, 2025)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation / (returns.deviation.std() + _EPSILON))


_CRITIC_FREE: dict[str, Estimator] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce++": reinforce_plus_plus,
    "reinforce++-baseline": reinforce_plus_plus_baseline,
}


def critic_free_advantages(batch: Batch, config: PPOSettings) -> Tensor:
    name = config.estimator
    estimator = _CRITIC_FREE.get(name) or import_callable(name, "algorithm.estimator")
    advantages = estimator(batch, config)
    if not isinstance(advantages, Tensor) or advantages.shape != (batch.num_steps,):
        found = getattr(advantages, "shape", type(advantages).__name__)
        raise InputError(
            f"algorithm.estimator {name} returned {found}; return a tensor with one number for "
            f"each of the batch's {batch.num_steps} steps"
        )
    return advantages.detach().to(batch.offsets.device, torch.float32)
