"""Preallocated buffers that steps are written into, and their cutting into a `Batch`."""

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

_FIRST_STEPS, _BLOCK_STEPS = 64, 8


@dataclass(frozen=True)
class Segment:
    episode: Episode
    slot: int
    start: int
    stop: int
    end: End
    final_obs: list[np.ndarray]
    info: dict[str, float]
    state_in: list[np.ndarray]


class _Frames:
    """A leaf that is so large that a second copy would matter, [time, slots, ...].

    It is kept in blocks of the system's own memory, each given back as soon as it is cut.
    """

    def __init__(self, leaf: Leaf, slots: int) -> None:
        self._leaf, self._slots, self._blocks = leaf, slots, list[np.ndarray]()

    def __setitem__(self, time: int, values: np.ndarray) -> None:
        if time // _BLOCK_STEPS == len(self._blocks):
            self._blocks.append(self._mapped(_BLOCK_STEPS, self._slots))
        self._blocks[time // _BLOCK_STEPS][time % _BLOCK_STEPS] = values

    def drain(self, cells: np.ndarray) -> np.ndarray:
        out, size = self._mapped(len(cells)), _BLOCK_STEPS * self._slots
        places = np.full(len(self._blocks) * size, -1)
        places[cells] = np.arange(len(cells))
        for own in reversed(places.reshape(-1, size)):
            out[own[own >= 0]] = self._blocks.pop().reshape(size, *out.shape[1:])[own >= 0]
        return out

    def _mapped(self, *size: int) -> np.ndarray:
        shape, dtype = (*size, *self._leaf.space.shape), self._leaf.space.dtype
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
        return np.frombuffer(memory, dtype).reshape(shape)


class RolloutBuffer:
    """One array per field, [time, slots, ...], which doubles when it is full."""

    def __init__(self, policy: Policy, actor: Actor, slots: int) -> None:
        self._policy, self._actor, capacity = policy, actor, _FIRST_STEPS
        self.obs = [
            _Frames(leaf, slots) if leaf.empty().size >= LARGE else leaf.empty(capacity, slots)
            for leaf in policy.tree.leaves
        ]
        self.notes = np.zeros((capacity, slots, actor.width), np.float32)
        self.actions = policy.distribution.blank(capacity, slots)
        self.rewards = np.zeros((capacity, slots), np.float32)

    def make_room(self, time: int) -> None:
        if time == len(self.rewards):
            self.obs = [own if isinstance(own, _Frames) else _doubled(own) for own in self.obs]
            self.notes, self.actions, self.rewards = map(
                _doubled, (self.notes, self.actions, self.rewards)
            )

    def cut(self, rows: list[Segment], policy_version: int) -> Batch:
        """The batch of `rows`. Their episodes' totals must already include them."""
        lengths = np.array([row.stop - row.start for row in rows])
        offsets = offsets_of(torch.from_numpy(lengths))
        shifts = np.array([row.start for row in rows]) - offsets[:-1].numpy()
        times = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        cells = times * self.rewards.shape[1] + np.repeat([row.slot for row in rows], lengths)

        def gather(array: np.ndarray | _Frames) -> torch.Tensor:
            if isinstance(array, _Frames):
                return torch.from_numpy(array.drain(cells))
            return torch.from_numpy(array.reshape(-1, *array.shape[2:]).take(cells, axis=0))

        actions = gather(self.actions)
        with torch.no_grad():
            log_prob, entropy = self._actor.assess(gather(self.notes), actions)
        leaves = self._policy.tree.leaves
        action_keys = [leaf.key("action") for leaf in self._policy.action_tree.leaves]
        steps: dict[Key, Any] = {
            **{leaf.key("obs"): gather(obs) for leaf, obs in zip(leaves, self.obs, strict=True)},
            **dict(zip(action_keys, self._policy.distribution.split(actions), strict=True)),
            ("reward",): gather(self.rewards),
            ("log_prob",): log_prob.contiguous(),
            ("entropy",): entropy.contiguous(),
            ("loss_mask",): np.ones(len(cells), bool),
        }
        fields: dict[Key, Any] = {
            **episode_fields([row.episode for row in rows]),
            ("policy_version",): np.full(len(rows), policy_version),
            ("end",): np.array([row.end for row in rows], np.int8),
        }
        for at, leaf in enumerate(leaves):
            fields[leaf.key("final_obs")] = np.stack([row.final_obs[at] for row in rows])
        for at, parts in enumerate(zip(*(row.state_in for row in rows), strict=True)):
            fields["state_in", str(at)] = np.stack(parts)
        fields |= info_fields([row.info for row in rows])
        problems = [row.episode.problem for row in rows]
        text = {"problem_id": np.array([problem and problem.id for problem in problems], object)}
        return Batch(nest(fields, len(rows)), nest(steps, len(cells)), offsets, text)


def _doubled(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, np.zeros_like(array)])
