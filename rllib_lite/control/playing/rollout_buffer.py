"""The rollout buffer: preallocated arrays that `ControlPlayer` writes each step into.

The arrays are [time, slots, ...], and a cell is one slot at one time. When playing stops, `cut`
copies the cells into a `Batch`, in which each trajectory segment's steps follow each other.
"""

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.episodes import Episode, episode_fields, info_fields
from rllib_lite.base.spaces import Leaf
from rllib_lite.control.playing.acting import Actor
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import LARGE, End, Key, nest, offsets_of
from rllib_lite.policies.policy import Policy

_FIRST_STEPS = 64
"""How many steps the buffer holds before it first doubles."""
_BLOCK_STEPS = 8
"""How many steps of a large observation share one block of memory."""


@dataclass(frozen=True)
class Segment:
    """A trajectory segment: the steps that `episode` took in `slot` from `start` until `stop`."""

    episode: Episode
    slot: int
    start: int
    stop: int
    end: End
    final_obs: list[np.ndarray]
    """The leaves of the observation after the last step."""
    info: dict[str, float]
    """The scalars of the last step's `info`."""
    state_in: list[np.ndarray]
    """The recurrent state before the first step."""


class _Frames:
    """A leaf of the observation, such as an image, so large that a second copy would matter.

    It is written like an array [time, slots, ...]. It is kept in blocks that are mapped from the
    operating system, so that each is given back as soon as it has been copied into the batch.
    """

    def __init__(self, leaf: Leaf, slots: int) -> None:
        self._leaf = leaf
        self._slots = slots
        self._blocks: list[np.ndarray] = []

    def __setitem__(self, time: int, values: np.ndarray) -> None:
        block = time // _BLOCK_STEPS
        if block == len(self._blocks):
            self._blocks.append(self._mapped(_BLOCK_STEPS, self._slots))
        self._blocks[block][time % _BLOCK_STEPS] = values

    def drain(self, cells: np.ndarray) -> np.ndarray:
        """The values in `cells`, each given as time * slots + slot. All blocks are freed."""
        out = self._mapped(len(cells))
        cells_per_block = _BLOCK_STEPS * self._slots
        block_shape = (cells_per_block, *out.shape[1:])
        # For each cell, its place in `out`, or -1 if it is part of no segment.
        places = np.full(len(self._blocks) * cells_per_block, -1)
        places[cells] = np.arange(len(cells))
        for block_places in reversed(places.reshape(-1, cells_per_block)):
            is_used = block_places >= 0
            # The block gets no name, so that it is freed before more of `out` is written.
            out[block_places[is_used]] = self._blocks.pop().reshape(block_shape)[is_used]
        return out

    def _mapped(self, *size: int) -> np.ndarray:
        """An array [*size, *leaf's shape] in a memory map of its own."""
        shape = (*size, *self._leaf.space.shape)
        dtype = self._leaf.space.dtype
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        return np.frombuffer(memory, dtype).reshape(shape)


class RolloutBuffer:
    """One array for each field, [time, slots, ...], which doubles when it is full.

    `obs` has one for each leaf of the observation. `notes` holds what `actor` wrote down with each
    action, from which it later gives the log-probability and the entropy.
    """

    def __init__(self, policy: Policy, actor: Actor, slots: int) -> None:
        self._policy = policy
        self._actor = actor
        self.obs: list[np.ndarray | _Frames] = []
        for leaf in policy.tree.leaves:
            if leaf.empty().size >= LARGE:
                self.obs.append(_Frames(leaf, slots))
            else:
                self.obs.append(leaf.empty(_FIRST_STEPS, slots))
        self.notes = np.zeros((_FIRST_STEPS, slots, actor.width), np.float32)
        self.actions = policy.distribution.blank(_FIRST_STEPS, slots)
        self.rewards = np.zeros((_FIRST_STEPS, slots), np.float32)

    def make_room(self, time: int) -> None:
        """Double the arrays if the step at `time` would not fit."""
        if time == len(self.rewards):
            self.obs = [leaf if isinstance(leaf, _Frames) else _doubled(leaf) for leaf in self.obs]
            self.notes = _doubled(self.notes)
            self.actions = _doubled(self.actions)
            self.rewards = _doubled(self.rewards)

    def cut(self, segments: list[Segment], policy_version: int) -> Batch:
        """A batch with a row for each segment. Their episodes' totals must already include them."""
        lengths = np.array([segment.stop - segment.start for segment in segments])
        offsets = offsets_of(torch.from_numpy(lengths))
        # For each step of the batch, the time and the slot at which it was played.
        shifts = np.array([segment.start for segment in segments]) - offsets[:-1].numpy()
        times = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        slots = np.repeat([segment.slot for segment in segments], lengths)
        cells = times * self.rewards.shape[1] + slots

        steps = self._step_fields(cells)
        rows = self._row_fields(segments, policy_version)
        problems = [segment.episode.problem for segment in segments]
        problem_ids = [problem.id if problem else None for problem in problems]
        text = {"problem_id": np.array(problem_ids, object)}
        return Batch(nest(rows, len(segments)), nest(steps, len(cells)), offsets, text)

    def _step_fields(self, cells: np.ndarray) -> dict[Key, Any]:
        policy = self._policy
        actions = _gather(self.actions, cells)
        with torch.no_grad():
            log_prob, entropy = self._actor.assess(_gather(self.notes, cells), actions)

        fields: dict[Key, Any] = {}
        for leaf, obs in zip(policy.tree.leaves, self.obs, strict=True):
            fields[leaf.key("obs")] = _gather(obs, cells)
        action_leaves = policy.distribution.split(actions)
        for leaf, values in zip(policy.action_tree.leaves, action_leaves, strict=True):
            fields[leaf.key("action")] = values
        fields[("reward",)] = _gather(self.rewards, cells)
        fields[("log_prob",)] = log_prob.contiguous()
        fields[("entropy",)] = entropy.contiguous()
        fields[("loss_mask",)] = np.ones(len(cells), bool)
        return fields

    def _row_fields(self, segments: list[Segment], policy_version: int) -> dict[Key, np.ndarray]:
        fields = episode_fields([segment.episode for segment in segments])
        fields[("policy_version",)] = np.full(len(segments), policy_version)
        fields[("end",)] = np.array([segment.end for segment in segments], np.int8)
        for index, leaf in enumerate(self._policy.tree.leaves):
            final_obs = [segment.final_obs[index] for segment in segments]
            fields[leaf.key("final_obs")] = np.stack(final_obs)
        states = [segment.state_in for segment in segments]
        for index, parts in enumerate(zip(*states, strict=True)):
            fields["state_in", str(index)] = np.stack(parts)
        return fields | info_fields([segment.info for segment in segments])


def _gather(array: np.ndarray | _Frames, cells: np.ndarray) -> torch.Tensor:
    """The values of `array`, [time, slots, ...], in `cells`, as [cells, ...]."""
    if isinstance(array, _Frames):
        return torch.from_numpy(array.drain(cells))
    by_cell = array.reshape(-1, *array.shape[2:])
    return torch.from_numpy(by_cell.take(cells, axis=0))


def _doubled(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, np.zeros_like(array)])
