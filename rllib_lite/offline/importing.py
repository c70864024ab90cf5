"""Checking logged steps against the run's spaces, and copying them into it as batches."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import Leaf, SpaceTree
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key, nest, offsets_of
from rllib_lite.errors import InputError
from rllib_lite.offline import logs_of
from rllib_lite.offline.base import Piece, Wanted, finding, warn
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import OFFLINE, logs_name
from rllib_lite.storage.records import File
from rllib_lite.storage.retention.pruning import remove_run_files

_FILE_BYTES = 2**23
_PIECE_BYTES = 1024
"""What one takes in memory beside its steps."""
_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread the held-out episodes evenly, and with no period."""
_BEYOND = "with an action beyond its bounds"


def import_logs(
    storage: Storage, offline: OfflineConfig, wanted: Wanted, columns: PolicyColumns | None = None
) -> tuple[File, ...]:
    """Copy `offline.data` into a run. Each piece becomes a row of a batch, and a group of its own.

    `columns` are those that an earlier policy was trained on, as for `logs_of`.
    """
    observation, action = wanted.spaces
    obs = SpaceTree(observation, mask_length(action) if wanted.masks else 0).leaves
    checks = _Checks(obs, SpaceTree(action).leaves)
    size = min(_FILE_BYTES, offline.memory_mib * 2**20 // 16)
    sides = [_Writer(storage, checks, size, is_held_out) for is_held_out in (False, True)]
    remove_run_files(storage, OFFLINE)
    numbers, episodes = itertools.count(), itertools.count(1)
    for logs in logs_of(offline, columns):
        broken: dict[int, bool] = {}  # The side of each episode that may have more pieces.
        with storage.draft(OFFLINE) as scratch:
            for piece in logs.pieces(wanted, scratch):
                if (side := broken.get(piece.episode)) is None:
                    side = next(episodes) * _GOLDEN % 1 < offline.holdout
                if piece.total is None:
                    broken[piece.episode] = side
                sides[side].add(next(numbers), checks.fitted(piece))
    checks.report()
    training, held_out = (side.close() for side in sides)
    if not training:
        raise InputError(
            "offline.data has no step whose outcome is known: none is terminated, or has a "
            "next_obs, or a row after it. Check offline.columns"
        )
    if offline.holdout and not held_out:
        warn(f"offline.data has too few episodes to hold {offline.holdout:.0%} of them out")
    return (*training, *held_out)


class _Checks:
    """Counts the steps that do not fit the spaces."""

    def __init__(self, obs: Sequence[Leaf], actions: Sequence[Leaf]) -> None:
        self.obs, self.actions = obs, actions
        self._counts, self._firsts = Counter[str](), dict[str, str]()

    def fitted(self, piece: Piece) -> Piece:
        """In the spaces' dtypes, with actions inside their bounds."""
        steps, obs, actions = len(piece.rewards), [], []
        for leaf, values in zip(self.obs, piece.obs, strict=True):
            obs.append(self._cast(piece, "an observation", leaf, values, steps + 1))
        for leaf, values in zip(self.actions, piece.actions, strict=True):
            if not leaf.is_choice and values.shape[1:] == leaf.space.shape:
                self._count(piece, _BEYOND, leaf.outside(self._rounded(leaf, values)))
                values = np.clip(values, *leaf.bounds)
            actions.append(self._cast(piece, "an action", leaf, values, steps))
        with np.errstate(over="ignore"):
            rewards = piece.rewards.astype(np.float32)
        self._count(piece, "with a reward that is not finite", ~np.isfinite(rewards))
        return replace(piece, obs=obs, actions=actions, rewards=rewards)

    def report(self) -> None:
        for what, count in self._counts.items():
            if what != _BEYOND:
                way_out = "; correct or remove those"
                raise InputError(finding(count, "step", what, self._firsts[what], way_out))
        if count := self._counts[_BEYOND]:
            outcome = ". Those are clipped; if they are many, check the actions' units"
            warn(finding(count, "step", _BEYOND, self._firsts[_BEYOND], outcome))

    def _cast(
        self, piece: Piece, what: str, leaf: Leaf, values: np.ndarray, count: int
    ) -> np.ndarray:
        if values.shape != (shape := (count, *leaf.space.shape)):
            raise InputError(f"{piece.where(0)}: {what} has the shape {values.shape}, not {shape}")
        with np.errstate(all="ignore"):
            cast = values.astype(leaf.space.dtype)
        wrong = ~np.isfinite(cast) if cast.dtype.kind == "f" else cast != values
        wrong = wrong | leaf.outside(cast) if leaf.is_choice else wrong
        self._count(piece, f"with {what} that is not in {leaf.space}", wrong)
        return cast

    @staticmethod
    def _rounded(leaf: Leaf, values: np.ndarray) -> np.ndarray:
        """As the bounds are, so that 0.1 is not beyond a float32's 0.1."""
        with np.errstate(over="ignore"):
            return values.astype(leaf.space.dtype) if leaf.space.dtype.kind == "f" else values

    def _count(self, piece: Piece, what: str, wrong: np.ndarray) -> None:
        if wrong.any():
            steps = np.flatnonzero(wrong.reshape(len(wrong), -1).any(1))
            self._counts[what] += len(steps)
            self._firsts.setdefault(what, piece.where(int(steps[0])))


class _Writer:
    def __init__(self, storage: Storage, leaves: _Checks, size: int, is_held_out: bool) -> None:
        self._storage, self._leaves, self._size = storage, leaves, size
        self._is_held_out, self._files = is_held_out, list[File]()
        self._pieces, self._bytes = dict[int, Piece](), 0

    def add(self, number: int, piece: Piece) -> None:
        self._pieces[number] = piece
        self._bytes += _PIECE_BYTES + sum(own.nbytes for own in (*piece.obs, *piece.actions))
        if self._bytes >= self._size:
            self.close()

    def close(self) -> list[File]:
        if self._pieces:
            name, batch = logs_name(len(self._files) + 1, self._is_held_out), self._batch()
            self._files.append(self._storage.write(name, partial(batch.write, compression="auto")))
        self._pieces, self._bytes = {}, 0
        return self._files

    def _batch(self) -> Batch:
        pieces, ids = list(self._pieces.values()), np.array(list(self._pieces))
        lengths = np.array([len(piece.rewards) for piece in pieces])
        totals = np.array([piece.total for piece in pieces], float)
        rows: dict[Key, np.ndarray] = {
            ("group_id",): ids,
            ("episode_id",): ids,
            ("episode_return",): totals,
            ("end",): np.array([End[piece.end.upper()] for piece in pieces], np.int8),
        }
        steps: dict[Key, np.ndarray] = {
            ("reward",): np.concatenate([piece.rewards for piece in pieces]),
            ("loss_mask",): np.ones(lengths.sum(), bool),
        }
        for at, leaf in enumerate(self._leaves.obs):
            steps[leaf.key("obs")] = np.concatenate([piece.obs[at][:-1] for piece in pieces])
            rows[leaf.key("final_obs")] = np.stack([piece.obs[at][-1] for piece in pieces])
        for at, leaf in enumerate(self._leaves.actions):
            steps[leaf.key("action")] = np.concatenate([piece.actions[at] for piece in pieces])
        offsets = offsets_of(torch.from_numpy(lengths))
        return Batch(nest(rows, len(pieces)), nest(steps, int(offsets[-1])), offsets)
