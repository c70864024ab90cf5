"""Stored steps in memory, and transitions drawn from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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

_DRAW_BYTES, _DRAW_UPDATES = 2**20, 64
"""Minibatches are drawn several at a time, up to this size and number."""
_HELD_OUT_STEPS = 8192
_RAW = RewardTransform()


class Transitions(NamedTuple):
    """Each tensor is [n, ...]. Observations are normalised, and are what a `Network` takes."""

    obs: list[Tensor]
    next_obs: list[Tensor]
    action: Tensor
    """As the environment got it."""
    units: Tensor
    """The same as critics take it: a Box from -1 to 1, and a choice one-hot."""
    reward: Tensor
    """The discounted sum of the rewards up to `next_obs`."""
    discount: Tensor
    """What the value of `next_obs` counts for: a power of gamma, or 0 after a termination."""

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.obs, *self.next_obs, *self[2:]]

    def each(self, change: Callable[[Tensor], Tensor]) -> Transitions:
        obs, next_obs = ([*map(change, own)] for own in (self.obs, self.next_obs))
        return Transitions(obs, next_obs, *map(change, self.tensors[-4:]))


class ReplayBuffer:
    """A ring of `capacity` steps, in which step number n of all that there were lies at n % that.

    An observation is held once: each step knows where the one after it lies.
    """

    def __init__(self, policy: Policy, capacity: int, skipped: int = 0) -> None:
        """`skipped` steps came before the first that is going to be added."""
        self._policy, self.capacity, self.steps = policy, capacity, skipped
        self._skipped = skipped
        self._obs = [leaf.empty(capacity) for leaf in policy.tree.leaves]
        blank = policy.distribution.blank(1)
        self._actions = np.zeros((capacity, *blank.shape[1:]), blank.dtype)
        self._rewards = np.zeros(capacity, np.float32)
        self._terminated = np.zeros(capacity, bool)
        self._following = np.zeros(capacity, np.int32)
        """The place of the episode's next step, or the complement of one in `_finals`."""
        self._finals = [leaf.empty(0) for leaf in policy.tree.leaves]
        self._free: list[int] = []
        """Unused places in `_finals`."""
        self._cut: dict[int, int] = {}
        """For each episode that has not ended, the number of its last step."""
        self._one_hot = Encoder(policy.action_space, ())
        self.step_bytes = step_bytes(policy)

    @staticmethod
    def fields(policy: Policy) -> list[Key]:
        """Those of a batch that `add` reads."""
        obs = [leaf.key(name) for leaf in policy.tree.leaves for name in ("obs", "final_obs")]
        actions = [leaf.key("action") for leaf in policy.action_tree.leaves]
        return [*obs, *actions, ("reward",), ("episode_id",), ("end",)]

    def __len__(self) -> int:
        return min(self.steps - self._skipped, self.capacity)

    def random_places(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The places of `count` steps, drawn uniformly with replacement."""
        places = rng.integers(len(self), size=count)
        if len(self) == self.capacity:
            return places
        return (self._skipped + places) % self.capacity

    def add(self, batch: Batch) -> None:
        """Put the steps of `batch` in place of the oldest."""
        policy, first, self.steps = self._policy, self.steps, self.steps + batch.num_steps
        places = np.arange(first, self.steps) % self.capacity
        lost = self._following[places]
        self._free += (~lost[lost < 0]).tolist()
        for ring, leaf in zip(self._obs, policy.tree.leaves, strict=True):
            ring[places] = batch.steps[leaf.key("obs")].numpy()
        taken = [batch.steps[leaf.key("action")] for leaf in policy.action_tree.leaves]
        actions = policy.distribution.join(taken).numpy()
        is_box = isinstance(policy.distribution, Gaussian)
        self._actions[places] = policy.distribution.for_env(actions) if is_box else actions
        self._rewards[places] = batch.steps["reward"].numpy()
        self._following[places], self._terminated[places] = (places + 1) % self.capacity, False
        self._end_rows(batch, first + batch.offsets.numpy())

    def _end_rows(self, batch: Batch, bounds: np.ndarray) -> None:
        """Give each row its last observation, until a later row goes on with its episode."""
        ends, lasts = batch.rows["end"].numpy(), (bounds[1:] - 1) % self.capacity
        self._terminated[lasts] = ends == End.TERMINATED
        if (lacking := len(batch) - len(self._free)) > 0:
            size = len(self._finals[0])
            grown = size + max(lacking, size // 4)
            self._finals = [np.resize(own, (grown, *own.shape[1:])) for own in self._finals]
            self._free += range(size, grown)
        finals = np.array([self._free.pop() for _ in lasts])
        self._following[lasts] = ~finals
        for held, leaf in zip(self._finals, self._policy.tree.leaves, strict=True):
            held[finals] = batch.rows[leaf.key("final_obs")].numpy()
        for row, episode in enumerate(batch.rows["episode_id"].tolist()):
            before = self._cut.pop(episode, -1)
            if before >= max(self.steps - self.capacity, 0):
                self._free.append(~int(self._following[before % self.capacity]))
                self._following[before % self.capacity] = bounds[row] % self.capacity
            if ends[row] == End.CUT:
                self._cut[episode] = int(bounds[row + 1]) - 1

    def transitions(
        self,
        places: np.ndarray,
        n_step: int,
        gamma: float,
        device: torch.device,
        transform: RewardTransform = _RAW,
    ) -> Transitions:
        """From each of `places`, `n_step` steps on, or as far as its episode is known."""
        last = places
        rewards = transform.apply(self._rewards[places], self._terminated[places])
        discounts = np.full(len(places), gamma)
        for _ in range(n_step - 1):
            goes_on = self._following[last] >= 0
            last = np.where(goes_on, self._following[last], last)
            rewards += (
                goes_on * discounts * transform.apply(self._rewards[last], self._terminated[last])
            )
            discounts[goes_on] *= gamma
        discounts[self._terminated[last]] = 0
        following = self._following[last]
        after, is_final = [ring[np.maximum(following, 0)] for ring in self._obs], following < 0
        for own, held in zip(after, self._finals, strict=True):
            own[is_final] = held[~following[is_final]]
        policy, actions = self._policy, torch.from_numpy(self._actions[places])
        obs, next_obs = (
            policy.normalize([torch.from_numpy(leaf).to(device) for leaf in own])
            for own in ([ring[places] for ring in self._obs], after)
        )
        if isinstance(policy.distribution, Gaussian):
            units = policy.distribution.in_units(actions.to(device))
        else:
            units = self._one_hot(policy.action_tree.unflatten(policy.distribution.split(actions)))
        rest = actions, units, *(torch.from_numpy(own).float() for own in (rewards, discounts))
        return Transitions(obs, next_obs, *(own.to(device) for own in rest))


def step_bytes(policy: Policy) -> int:
    """What a step takes in a `ReplayBuffer`."""
    obs = sum(leaf.empty().nbytes for leaf in policy.tree.leaves)
    return obs + policy.distribution.blank(1).nbytes + 9


@dataclass(frozen=True)
class StoredSteps:
    """The `Experience` of an algorithm with `ReplaySettings` or `OfflineSettings`."""

    _replay: ReplayBuffer
    _seed: int
    _device: torch.device
    _size: int
    updates: int
    """How many updates this iteration is to make."""
    _latest: Batch | None = None
    _held_out: ReplayBuffer | None = None
    _logged_rewards: RewardStatistics | None = None
    _transform: RewardTransform = _RAW

    @property
    def steps(self) -> int:
        """How many steps the run has collected, or how many logged ones are in memory."""
        return self._replay.steps

    def latest(self) -> Batch:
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
        """Drawn with replacement, by the run's seed, the iteration and `seed`."""
        rng = np.random.default_rng(derive_seed(self._seed, "sample", seed))
        places = self._replay.random_places(rng, count)
        return self._replay.transitions(places, n_step, gamma, self._device, self._transform)

    def draws(self, *, gamma: float = 1, n_step: int = 1) -> Iterator[Transitions]:
        """The rows of `minibatches`, several of them at a time."""
        together = min(max(_DRAW_BYTES // (self._size * self._replay.step_bytes), 1), _DRAW_UPDATES)
        for first in range(0, self.updates, together):
            count = self._size * min(together, self.updates - first)
            yield self.sample(count, -1 - first, gamma=gamma, n_step=n_step)

    def minibatches(self, *, gamma: float = 1, n_step: int = 1) -> Iterator[Transitions]:
        """One of `minibatch_size` steps for each update that is due."""
        for drawn in self.draws(gamma=gamma, n_step=n_step):
            leaves = len(drawn.obs)
            for own in zip(*(tensor.split(self._size) for tensor in drawn.tensors), strict=True):
                yield Transitions([*own[:leaves]], [*own[leaves:-4]], *own[-4:])

    def held_out(self, *, gamma: float = 1) -> Iterator[Transitions]:
        """Steps of the episodes that are never trained on. They are the same in each iteration."""
        if replay := self._held_out:
            count = min(len(replay), _HELD_OUT_STEPS)
            places = np.arange(count) * len(replay) // count
            for own in np.array_split(places, -(-count // self._size)):
                yield replay.transitions(own, 1, gamma, self._device, self._transform)
