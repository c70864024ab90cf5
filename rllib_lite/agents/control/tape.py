"""Preallocated buffers that steps are written into, and their cutting into a `Batch`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rllib_lite.agents.episodes import Episode, episode_fields, info_fields
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.policies.policy import Policy


@dataclass(frozen=True)
class Row:
    episode: Episode
    lane: int
    start: int
    stop: int
    end: End
    final_obs: list[np.ndarray]
    info: dict[str, float]
    state_in: list[np.ndarray]


class Tape:
    """One array per field, [time, lanes, ...], which doubles when it is full."""

    def __init__(self, policy: Policy, lanes: int, capacity: int) -> None:
        self._policy = policy
        size = policy.distribution.size
        self.obs = [leaf.empty(capacity, lanes) for leaf in policy.tree.leaves]
        self.outputs = np.zeros((capacity, lanes, size), np.float32)
        self.actions = policy.distribution.blank(capacity, lanes)
        self.rewards = np.zeros((capacity, lanes), np.float32)

    def make_room(self, time: int) -> None:
        if time == len(self.rewards):
            *self.obs, self.outputs, self.actions, self.rewards = (
                np.concatenate([array, np.zeros_like(array)])
                for array in (*self.obs, self.outputs, self.actions, self.rewards)
            )

    def cut(self, rows: list[Row], policy_version: int) -> Batch:
        """The batch of `rows`. Their episodes' totals must already include them."""
        lengths = np.array([row.stop - row.start for row in rows])
        offsets = offsets_of(torch.from_numpy(lengths))
        shifts = np.array([row.start for row in rows]) - offsets[:-1].numpy()
        times = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
        cells = times * self.rewards.shape[1] + np.repeat([row.lane for row in rows], lengths)

        def gather(array: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(array.reshape(-1, *array.shape[2:]).take(cells, axis=0))

        actions = gather(self.actions)
        with torch.no_grad():
            log_prob, entropy = self._policy.distribution.assess(gather(self.outputs), actions)
        leaves = self._policy.tree.leaves
        steps: dict[Key, Any] = {
            **{leaf.key("obs"): gather(obs) for leaf, obs in zip(leaves, self.obs, strict=True)},
            ("action",): actions,
            ("reward",): gather(self.rewards),
            ("log_prob",): log_prob,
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
