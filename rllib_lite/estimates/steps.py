"""A run's logged steps as one table of numbers, which is what the models of a log are fitted to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from rllib_lite.base.spaces import SpaceTree
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File

_ROUNDING = 1e-6


class FlatSpace:
    """The values of a space as rows of numbers, with a column for each entry of each leaf.

    Args:
        space: An observation space or an action space.
        role: "obs" or "action".
        table_columns: By role, the names that the columns had in the user's table, if any.
    """

    def __init__(
        self, space: Space[Any], role: str, table_columns: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.leaves = SpaceTree(space).leaves
        self._sizes = [math.prod(leaf.space.shape) for leaf in self.leaves]
        self.names: list[str] = []
        self.is_label: list[bool] = []
        """For each column, whether its values name options, and so have no order."""
        for leaf, size in zip(self.leaves, self._sizes, strict=True):
            name = ".".join(leaf.key(role))
            self.names += [name] if size == 1 else [f"{name}[{entry}]" for entry in range(size)]
            self.is_label += [leaf.is_choice] * size
        if table_columns and len(table_columns.get(role, ())) == len(self.names):
            self.names = list(table_columns[role])

    def rows(self, leaves: Sequence[Any]) -> Tensor:
        """The values `leaves`, each [n, ...], as float64 [n, columns]."""
        parts = [torch.as_tensor(leaf).reshape(len(leaf), -1).double() for leaf in leaves]
        return torch.cat(parts, 1)

    def leaves_of(self, rows: Tensor) -> list[np.ndarray]:
        """The inverse of `rows`."""
        leaves = []
        for leaf, part in zip(self.leaves, rows.split(self._sizes, 1), strict=True):
            leaves.append(part.numpy().reshape(-1, *leaf.space.shape).astype(leaf.space.dtype))
        return leaves


@dataclass(frozen=True)
class Steps:
    """Logged steps, one episode after another. A piece of an episode counts as one."""

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    next_obs: Tensor
    has_next_obs: Tensor
    """False for a terminal step, after which many logs have no true observation."""
    episode: Tensor
    """The index of each step's episode in the fields below."""
    time: Tensor
    """How many steps of its episode came before each step."""
    lengths: Tensor
    returns: Tensor
    """Each episode's return. NaN unless it is logged from its start to its end."""

    def __len__(self) -> int:
        return len(self.obs)

    @property
    def is_whole(self) -> Tensor:
        """For each episode, whether it is logged from its start to its end."""
        return ~self.returns.isnan()

    @property
    def is_last(self) -> Tensor:
        """For each step, whether it is the last that is logged of its episode."""
        return self.time + 1 == self.lengths[self.episode]

    @property
    def is_final(self) -> Tensor:
        """For each step, whether its episode is known to end with it."""
        return ~self.has_next_obs | (self.is_last & self.is_whole[self.episode])


def read_steps(
    storage: Storage, files: Sequence[File], obs: FlatSpace, actions: FlatSpace, most_steps: int
) -> Steps:
    """Read the batches `files`. If they have over `most_steps`, episodes are left out evenly."""
    total_steps = sum(Batch.read(storage.fetch(file)).num_steps for file in files)
    stride = math.ceil(total_steps / most_steps)
    batches = []
    episodes_before = 0
    for file in files:
        batch = Batch.read(storage.local_path(file))
        first = -episodes_before % stride
        episodes_before += len(batch)
        if first < len(batch):
            batches.append(batch[first::stride])
    batch = Batch.concat(batches)

    observations = obs.rows([batch.steps[leaf.key("obs")] for leaf in obs.leaves])
    last_steps = batch.offsets[1:] - 1
    next_obs = observations.roll(-1, 0)
    next_obs[last_steps] = obs.rows([batch.rows[leaf.key("final_obs")] for leaf in obs.leaves])
    has_next_obs = torch.ones(batch.num_steps, dtype=torch.bool)
    has_next_obs[last_steps] = batch.rows["end"] != End.TERMINATED
    # A table's last row may give only the final observation, and yet have earned a reward.
    rewards = batch.steps["reward"].double()
    returns = batch.rows["episode_return"].double()
    missing = returns - torch.from_numpy(batch.sum_per_row(rewards))
    is_rounding = missing.abs() <= _ROUNDING * torch.from_numpy(batch.sum_per_row(rewards.abs()))
    rewards[last_steps] += torch.where(is_rounding, 0, missing).nan_to_num()
    return Steps(
        obs=observations,
        actions=actions.rows([batch.steps[leaf.key("action")] for leaf in actions.leaves]),
        rewards=rewards,
        next_obs=next_obs,
        has_next_obs=has_next_obs,
        episode=batch.per_step(torch.arange(len(batch))),
        time=torch.arange(batch.num_steps) - batch.per_step(batch.offsets[:-1]),
        lengths=batch.lengths,
        returns=returns,
    )


def spread_evenly(count: int, most: int) -> Tensor:
    """The indices of at most `most` of `count` things, from all over, with no period."""
    if count <= most:
        return torch.arange(count)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order[:most].sort().values
