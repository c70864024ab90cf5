"""The replay buffer, and the minibatches of transitions that off-policy algorithms draw from it.

A learner's feed fills a `ReplayBuffer`, from the run's rollouts or from logs. In each iteration
the algorithm gets `StoredSteps`, a seeded view of the buffer that yields `Transitions`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_lite.algorithms.reward_scaling import RewardStatistics, RewardTransform
from rllib_lite.base.seeds import derive_seed
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key
from rllib_lite.errors import InputError
from rllib_lite.policies.distributions import Gaussian
from rllib_lite.policies.encoders import Encoder
from rllib_lite.policies.policy import Policy

# To save calls, minibatches are drawn several at a time, up to this size and number.
_MAX_BYTES_PER_DRAW = 2**20
_MAX_MINIBATCHES_PER_DRAW = 64
_MAX_HELD_OUT_STEPS = 8192
"""Bounds the time that the held-out loss takes in each iteration."""
_BOOKKEEPING_BYTES = 4 + 1 + 4
"""A step's reward, its termination flag and the position of its next step."""
_UNSCALED = RewardTransform()


class Transitions(NamedTuple):
    """A minibatch from the replay buffer. Each tensor is [n, ...]."""

    obs: list[Tensor]
    """The leaves of the observation. They are normalised, and are what a `Network` takes."""
    next_obs: list[Tensor]
    action: Tensor
    """The action as the environment got it."""
    units: Tensor
    """The action as critics take it: a Box from -1 to 1, and a choice one-hot."""
    reward: Tensor
    """The discounted sum of the rewards up to `next_obs`."""
    discount: Tensor
    """What the value of `next_obs` counts for: a power of gamma, or 0 after a termination."""

    @property
    def tensors(self) -> list[Tensor]:
        """All tensors in one flat list, in the order of the fields."""
        return [*self.obs, *self.next_obs, self.action, self.units, self.reward, self.discount]

    def each(self, change: Callable[[Tensor], Tensor]) -> Transitions:
        """These transitions with `change` applied to every tensor."""
        return _from_tensors([change(tensor) for tensor in self.tensors])


def _from_tensors(tensors: Sequence[Tensor]) -> Transitions:
    """The inverse of `Transitions.tensors`."""
    *leaves, action, units, reward, discount = tensors
    half = len(leaves) // 2
    return Transitions(leaves[:half], leaves[half:], action, units, reward, discount)


class ReplayBuffer:
    """A ring buffer of the latest steps. Step number n of the run lies at position n % capacity.

    An observation is held once: each step knows the position of the step after it. Only the last
    step of a row has none, so the observation after it is held in a table of final observations.

    Args:
        policy: Gives the observation and action spaces, and normalises what is drawn.
        capacity: The most steps that the buffer holds.
        skipped: How many steps came before the first that is going to be added.
    """

    def __init__(self, policy: Policy, capacity: int, skipped: int = 0) -> None:
        self.capacity = capacity
        self.steps = skipped
        """How many steps there have been, including those skipped and those overwritten."""
        self.step_bytes = step_bytes(policy)
        self._policy = policy
        self._skipped = skipped
        self._one_hot = Encoder(policy.action_space, ())

        self._obs = [leaf.empty(capacity) for leaf in policy.tree.leaves]
        blank_action = policy.distribution.blank(1)
        self._actions = np.zeros((capacity, *blank_action.shape[1:]), blank_action.dtype)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminated = np.zeros(capacity, bool)
        self._next = np.zeros(capacity, np.int32)
        """The position of the episode's next step, or `~i`, a negative, for `_final_obs[i]`."""

        self._final_obs = [leaf.empty(0) for leaf in policy.tree.leaves]
        self._free_finals: list[int] = []
        """The unused indices of `_final_obs`."""
        self._open_episodes: dict[int, int] = {}
        """For each episode that has not ended, the number of its last step."""

    @staticmethod
    def fields(policy: Policy) -> list[Key]:
        """The fields of a batch that `add` reads."""
        obs = [leaf.key(name) for leaf in policy.tree.leaves for name in ("obs", "final_obs")]
        actions = [leaf.key("action") for leaf in policy.action_tree.leaves]
        return [*obs, *actions, ("reward",), ("episode_id",), ("end",)]

    def __len__(self) -> int:
        return min(self.steps - self._skipped, self.capacity)

    def random_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The positions of `count` steps, drawn uniformly with replacement."""
        positions = rng.integers(len(self), size=count)
        if len(self) == self.capacity:
            return positions
        return (self._skipped + positions) % self.capacity

    def add(self, batch: Batch) -> None:
        """Put the steps of `batch` in place of the oldest."""
        policy = self._policy
        first_step = self.steps
        self.steps += batch.num_steps
        positions = np.arange(first_step, self.steps) % self.capacity

        overwritten_links = self._next[positions]
        self._free_finals += (~overwritten_links[overwritten_links < 0]).tolist()

        for ring, leaf in zip(self._obs, policy.tree.leaves, strict=True):
            ring[positions] = batch.steps[leaf.key("obs")].numpy()
        action_leaves = [batch.steps[leaf.key("action")] for leaf in policy.action_tree.leaves]
        actions = policy.distribution.join(action_leaves).numpy()
        if isinstance(policy.distribution, Gaussian):
            actions = policy.distribution.for_env(actions)
        self._actions[positions] = actions
        self._rewards[positions] = batch.steps["reward"].numpy()
        self._terminated[positions] = False
        self._next[positions] = (positions + 1) % self.capacity

        row_bounds = first_step + batch.offsets.numpy()
        self._end_rows(batch, row_bounds)
        self._link_rows(batch, row_bounds)

    def _end_rows(self, batch: Batch, row_bounds: np.ndarray) -> None:
        """Point the last step of each row at the row's final observation."""
        last_positions = (row_bounds[1:] - 1) % self.capacity
        self._terminated[last_positions] = batch.rows["end"].numpy() == End.TERMINATED
        finals = self._allocate_finals(len(batch))
        self._next[last_positions] = ~finals
        for table, leaf in zip(self._final_obs, self._policy.tree.leaves, strict=True):
            table[finals] = batch.rows[leaf.key("final_obs")].numpy()

    def _allocate_finals(self, count: int) -> np.ndarray:
        """Take `count` unused indices of `_final_obs`, which grows if it has too few."""
        shortfall = count - len(self._free_finals)
        if shortfall > 0:
            size = len(self._final_obs[0])
            new_size = size + max(shortfall, size // 4)
            self._final_obs = [
                np.resize(table, (new_size, *table.shape[1:])) for table in self._final_obs
            ]
            self._free_finals += range(size, new_size)
        return np.array([self._free_finals.pop() for _ in range(count)])

    def _link_rows(self, batch: Batch, row_bounds: np.ndarray) -> None:
        """Where a row continues an episode, point the episode's previous step at the row."""
        ends = batch.rows["end"].numpy()
        oldest_step = max(self.steps - self.capacity, 0)
        for row, episode in enumerate(batch.rows["episode_id"].tolist()):
            previous_step = self._open_episodes.pop(episode, None)
            if previous_step is not None and previous_step >= oldest_step:
                position = previous_step % self.capacity
                self._free_finals.append(~int(self._next[position]))
                self._next[position] = row_bounds[row] % self.capacity
            if ends[row] == End.CUT:
                self._open_episodes[episode] = int(row_bounds[row + 1]) - 1

    def transitions(
        self,
        positions: np.ndarray,
        n_step: int,
        gamma: float,
        device: torch.device,
        transform: RewardTransform = _UNSCALED,
    ) -> Transitions:
        """The transition from each of `positions`, with rewards scaled by `transform`.

        Each goes `n_step` steps on, or as far as its episode is known.
        """
        rewards = transform.apply(self._rewards[positions], self._terminated[positions])
        discounts = np.full(len(positions), gamma)
        last = positions
        for _ in range(n_step - 1):
            continues = self._next[last] >= 0
            last = np.where(continues, self._next[last], last)
            step_rewards = transform.apply(self._rewards[last], self._terminated[last])
            rewards += np.where(continues, discounts, 0) * step_rewards
            discounts[continues] *= gamma
        discounts[self._terminated[last]] = 0

        obs = self._normalized([ring[positions] for ring in self._obs], device)
        next_obs = self._normalized(self._obs_after(last), device)
        actions = torch.from_numpy(self._actions[positions])
        return Transitions(
            obs=obs,
            next_obs=next_obs,
            action=actions.to(device),
            units=self._as_critics_input(actions, device),
            reward=torch.from_numpy(rewards).float().to(device),
            discount=torch.from_numpy(discounts).float().to(device),
        )

    def _obs_after(self, positions: np.ndarray) -> list[np.ndarray]:
        """The leaves of the observation that follows the step at each of `positions`."""
        links = self._next[positions]
        is_final = links < 0
        leaves = [ring[np.maximum(links, 0)] for ring in self._obs]
        for leaf, table in zip(leaves, self._final_obs, strict=True):
            leaf[is_final] = table[~links[is_final]]
        return leaves

    def _normalized(self, leaves: list[np.ndarray], device: torch.device) -> list[Tensor]:
        return self._policy.normalize([torch.from_numpy(leaf).to(device) for leaf in leaves])

    def _as_critics_input(self, actions: Tensor, device: torch.device) -> Tensor:
        distribution = self._policy.distribution
        if isinstance(distribution, Gaussian):
            return distribution.in_units(actions.to(device))
        choices = self._policy.action_tree.unflatten(distribution.split(actions))
        return self._one_hot(choices).to(device)


def step_bytes(policy: Policy) -> int:
    """The bytes that one step takes in a `ReplayBuffer`."""
    obs_bytes = sum(leaf.empty().nbytes for leaf in policy.tree.leaves)
    action_bytes = policy.distribution.blank(1).nbytes
    return obs_bytes + action_bytes + _BOOKKEEPING_BYTES


@dataclass(frozen=True)
class StoredSteps:
    """The `Experience` of an algorithm with `ReplaySettings` or `OfflineSettings`.

    Several methods take `gamma`, the discount, and `n_step`, the number of steps whose rewards a
    transition sums before it bootstraps.
    """

    _replay: ReplayBuffer
    _seed: int
    _device: torch.device
    _size: int
    """The size of a minibatch."""
    updates: int
    """How many updates this iteration is to make."""
    _latest: Batch | None = None
    _held_out: ReplayBuffer | None = None
    _logged_rewards: RewardStatistics | None = None
    _transform: RewardTransform = _UNSCALED

    @property
    def steps(self) -> int:
        """How many steps the run has collected, or how many logged ones are in memory."""
        return self._replay.steps

    def latest(self) -> Batch:
        """The batch that this iteration collected, on the learner's device."""
        if self._latest is None:
            raise InputError("an offline run has no latest batch; use experience.minibatches")
        return self._latest.to(self._device)

    def with_scaled_rewards(
        self, statistics: RewardStatistics, gamma: float
    ) -> tuple[StoredSteps, RewardTransform]:
        """These steps with rewards of mean 0 and variance 1, and the transform that gives those.

        Keep `statistics` as an attribute of the algorithm, and call this once in each update: it
        adds the latest batch to them, or the first time an offline run's logs.
        """
        if self._latest is not None:
            statistics.add(self._latest)
        elif self._logged_rewards and not statistics.count:
            statistics.load_state_dict(self._logged_rewards.state_dict())
        transform = statistics.transform(gamma)
        return replace(self, _transform=transform), transform

    def sample(self, count: int, seed: int, *, gamma: float = 1, n_step: int = 1) -> Transitions:
        """Draw `count` transitions with replacement, by the run's seed, iteration and `seed`."""
        rng = np.random.default_rng(derive_seed(self._seed, "sample", seed))
        positions = self._replay.random_positions(rng, count)
        return self._replay.transitions(positions, n_step, gamma, self._device, self._transform)

    def draws(self, *, gamma: float = 1, n_step: int = 1) -> Iterator[Transitions]:
        """The transitions that `minibatches` yields, with several minibatches in each item."""
        minibatch_bytes = self._size * self._replay.step_bytes
        per_draw = min(max(_MAX_BYTES_PER_DRAW // minibatch_bytes, 1), _MAX_MINIBATCHES_PER_DRAW)
        for first_update in range(0, self.updates, per_draw):
            count = self._size * min(per_draw, self.updates - first_update)
            seed = -1 - first_update  # Negative, to leave the others to an algorithm's own draws.
            yield self.sample(count, seed, gamma=gamma, n_step=n_step)

    def minibatches(self, *, gamma: float = 1, n_step: int = 1) -> Iterator[Transitions]:
        """A minibatch of `minibatch_size` transitions for each update that is due."""
        for draw in self.draws(gamma=gamma, n_step=n_step):
            split_tensors = [tensor.split(self._size) for tensor in draw.tensors]
            for tensors in zip(*split_tensors, strict=True):
                yield _from_tensors(tensors)

    def held_out(self, *, gamma: float = 1) -> Iterator[Transitions]:
        """Minibatches of the episodes that are never trained on, the same in each iteration."""
        buffer = self._held_out
        if not buffer:
            return
        count = min(len(buffer), _MAX_HELD_OUT_STEPS)
        evenly_spaced = np.arange(count) * len(buffer) // count
        for positions in np.array_split(evenly_spaced, math.ceil(count / self._size)):
            yield buffer.transitions(positions, 1, gamma, self._device, self._transform)
