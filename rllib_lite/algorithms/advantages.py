"""Advantage estimators: pure functions from a batch to one number per step.

PPO chooses one by `algorithm.estimator`. GAE needs a critic. Most of the others compare an
episode's return, R, with those of its group, and give the result to each of its steps.
"""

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
"""Added to a standard deviation, so that equal values do not divide by zero."""


def discounted_sums(values: Tensor, discount: float, offsets: Tensor) -> Tensor:
    """x[t] = values[t] + discount * x[t + 1] within each row, [steps].

    Row i is `values[offsets[i] : offsets[i + 1]]`. Each pass doubles how far ahead a step has
    looked, so a row of L steps takes log2(L) passes.
    """
    sums = values.clone()
    # What the sum that lies `reach` steps ahead counts for. It is 0 across the end of a row.
    carry = torch.full_like(values, discount)
    carry[offsets[1:] - 1] = 0
    longest = int(offsets.diff().max())
    reach = 1
    while reach < longest:
        sums[:-reach] += carry[:-reach] * sums[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return sums


def gae(
    batch: Batch, rewards: Tensor, values: Tensor, final_values: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantages and value targets, [steps] (Schulman et al., 2016).

    Args:
        batch: Says where each row ends, and how.
        rewards: Each step's reward, [steps].
        values: The critic's value of each step's observation, [steps].
        final_values: The value of each row's `final_obs`, [rows]. It is bootstrapped from unless
            the episode terminated there.
        gamma: The discount.
        lam: GAE's lambda, from 0 for one-step TD errors to 1 for the return to the row's end.
    """
    last_steps = batch.offsets[1:] - 1
    terminated = batch.rows["end"] == End.TERMINATED
    next_values = values.roll(-1)
    next_values[last_steps] = torch.where(terminated, 0, final_values)
    td_errors = rewards + gamma * next_values - values
    advantages = discounted_sums(td_errors, gamma * lam, batch.offsets)
    return advantages, advantages + values


def standardize(values: Tensor) -> Tensor:
    """`values`, shifted and scaled to the mean 0 and the standard deviation 1."""
    std, mean = torch.std_mean(values.double(), correction=0)
    return ((values - mean) / (std + _EPSILON)).float()


class _Returns:
    """Each episode's return compared with those of its group. Every array is [episodes]."""

    def __init__(self, batch: Batch) -> None:
        groups = Groups.of(batch)
        self._batch = batch
        self._groups = groups
        rewards = batch.steps["reward"]
        returns = groups.per_episode(batch.sum_per_row(rewards))
        # These bound the rounding error of the returns, within which they count as tied.
        magnitudes = groups.per_episode(batch.sum_per_row(rewards.abs()))
        self.deviation = groups.deviations(returns, magnitudes)
        """The return minus its group's mean."""
        self.group_std = groups.std(returns, magnitudes)[groups.group_of_episode]
        self.group_size = groups.sizes[groups.group_of_episode]

    def per_step(self, per_episode: np.ndarray) -> Tensor:
        """Give each step the value of its episode, [steps]."""
        per_row = torch.from_numpy(per_episode[self._groups.episode_of_row])
        return self._batch.per_step(per_row.to(self._batch.offsets.device, torch.float32))


def grpo(batch: Batch, config: PPOSettings) -> Tensor:
    """(R - group mean) / group standard deviation (Shao et al., 2024)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation / (returns.group_std + _EPSILON))


def dr_grpo(batch: Batch, config: PPOSettings) -> Tensor:
    """R - group mean, which does not inflate nearly tied groups (Liu et al., 2025)."""
    returns = _Returns(batch)
    return returns.per_step(returns.deviation)


def rloo(batch: Batch, config: PPOSettings) -> Tensor:
    """R - the mean of the group's other episodes (Ahmadian et al., 2024)."""
    returns = _Returns(batch)
    other_episodes = np.maximum(returns.group_size - 1, 1)
    return returns.per_step(returns.deviation * returns.group_size / other_episodes)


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
    """Each step's advantage by `config.estimator`: a name above, or a user's import string."""
    name = config.estimator
    estimator = _CRITIC_FREE.get(name) or import_callable(name, "algorithm.estimator")
    advantages = estimator(batch, config)
    if not isinstance(advantages, Tensor) or advantages.shape != (batch.num_steps,):
        shape_or_type = getattr(advantages, "shape", type(advantages).__name__)
        raise InputError(
            f"algorithm.estimator {name} returned {shape_or_type}; return a tensor with one "
            f"number for each of the batch's {batch.num_steps} steps"
        )
    return advantages.detach().to(batch.offsets.device, torch.float32)
