"""Checking logged steps against the run's spaces, and copying them into it as batches.

Offline training reads only these copies. A share of the episodes, `offline.holdout`, goes into
files of its own.
"""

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
from rllib_lite.offline.base import LogRequirements, Piece, finding, warn
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import OFFLINE, logs_name
from rllib_lite.storage.records import File
from rllib_lite.storage.retention.pruning import remove_run_files

_FILE_BYTES = 2**23
"""The size at which a batch is written, unless a 16th of `offline.memory_mib` is less."""
_PIECE_BYTES = 1024
"""The memory that a trajectory segment takes beside its steps."""
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""0.618... times 2**64. Its multiples spread the held-out episodes evenly, and with no period."""
_BEYOND_BOUNDS = "with an action beyond its bounds"
"""The only fault that gets a warning and not an error."""
_BEYOND_GUESS = "with an action far beyond those that the policy first learned from"
"""Clipping it would credit a small action with what a large one did."""
_GUESS_TOLERANCE = 0.1
"""The share of their range by which actions may pass bounds that are guessed."""
_NAME_THE_ACTIONS = (
    ". If they are right, give all possible actions as offline.action_space, and train from new "
    "weights"
)


def import_logs(
    storage: Storage,
    offline: OfflineConfig,
    wanted: LogRequirements,
    columns: PolicyColumns | None = None,
    prefix: str = "",
) -> tuple[File, ...]:
    """Copy `offline.data` into a run, and return the training files and then the held-out ones.

    Each trajectory segment becomes a row of a batch, and a group of its own.

    Args:
        storage: The run's directory. An earlier copy in it is removed.
        offline: The run's `offline` settings.
        wanted: The run's spaces, and whether it needs action masks and rewards.
        columns: The columns that an earlier policy was trained on, as for `logs_of`.
        prefix: What the files' names begin with, for a copy that is not the run's own.
    """
    observation_space, action_space = wanted.spaces
    mask_size = mask_length(action_space) if wanted.masks else 0
    obs_leaves = SpaceTree(observation_space, mask_size).leaves
    action_leaves = SpaceTree(action_space).leaves
    checks = _SpaceChecks(obs_leaves, action_leaves, wanted.bounds_are_guessed)
    file_bytes = min(_FILE_BYTES, offline.memory_mib * 2**20 // 16)
    new_writer = partial(_BatchWriter, storage, prefix, obs_leaves, action_leaves, file_bytes)
    training = new_writer(is_held_out=False)
    held_out = new_writer(is_held_out=True)
    remove_run_files(storage, prefix + OFFLINE)

    piece_numbers = itertools.count()
    for logs in logs_of(offline, columns):
        with storage.draft(prefix + OFFLINE) as scratch:
            for piece in logs.pieces(wanted, scratch):
                writer = held_out if _is_held_out(piece, offline.holdout) else training
                writer.add(next(piece_numbers), checks.fitted(piece))
    checks.report()

    training.flush()
    held_out.flush()
    if held_out.files and not training.files:
        warn(_too_few_to_hold_out(offline))
        return import_logs(
            storage, offline.model_copy(update={"holdout": 0}), wanted, columns, prefix
        )
    if not training.files:
        raise InputError(
            "offline.data has no step whose outcome is known: none is terminated, or has a "
            "next_obs, or a row after it. Check offline.columns"
        )
    if offline.holdout and not held_out.files:
        warn(_too_few_to_hold_out(offline))
    return (*training.files, *held_out.files)


def _is_held_out(piece: Piece, share: float) -> bool:
    """Whether the episode of `piece` is held out. No other episode has a say in that."""
    key = piece.episode if piece.split_key is None else piece.split_key
    return (int(key) + 1) * _GOLDEN_RATIO % 2**64 < share * 2**64


def _too_few_to_hold_out(offline: OfflineConfig) -> str:
    return f"offline.data has too few episodes to hold {offline.holdout:.0%} of them out"


class _SpaceChecks:
    """Fits segments to the spaces, and counts the steps that do not fit, to report them at once."""

    def __init__(
        self, obs_leaves: Sequence[Leaf], action_leaves: Sequence[Leaf], bounds_are_guessed: bool
    ) -> None:
        self._obs_leaves = obs_leaves
        self._action_leaves = action_leaves
        self._bounds_are_guessed = bounds_are_guessed
        # For each fault, as a message words it: how many steps have it, and where the first is.
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def fitted(self, piece: Piece) -> Piece:
        """The segment in the spaces' dtypes, with its actions clipped to their bounds."""
        steps = len(piece.rewards)
        obs = []
        for leaf, values in zip(self._obs_leaves, piece.obs, strict=True):
            obs.append(self._cast(piece, "an observation", leaf, values, steps + 1))
        actions = []
        for leaf, values in zip(self._action_leaves, piece.actions, strict=True):
            if not leaf.is_choice and values.shape[1:] == leaf.space.shape:
                self._count(piece, _BEYOND_BOUNDS, leaf.outside(_rounded_like_bounds(leaf, values)))
                clipped = np.clip(values, *leaf.bounds)
                if self._bounds_are_guessed:
                    low, high = leaf.bounds
                    is_far = np.abs(values - clipped) > _GUESS_TOLERANCE * (high - low)
                    self._count(piece, _BEYOND_GUESS, is_far)
                values = clipped
            actions.append(self._cast(piece, "an action", leaf, values, steps))
        with np.errstate(over="ignore"):
            rewards = piece.rewards.astype(np.float32)
        self._count(piece, "with a reward that is not finite", ~np.isfinite(rewards))
        return replace(piece, obs=obs, actions=actions, rewards=rewards)

    def report(self) -> None:
        """Raise for the first kind of fault that was counted, or warn of clipped actions."""
        for fault, count in self._counts.items():
            if fault != _BEYOND_BOUNDS:
                way_out = "; correct or remove those"
                if self._bounds_are_guessed and fault.startswith("with an action"):
                    way_out += _NAME_THE_ACTIONS
                raise InputError(finding(count, "step", fault, self._first_places[fault], way_out))
        clipped = self._counts[_BEYOND_BOUNDS]
        if clipped:
            first_place = self._first_places[_BEYOND_BOUNDS]
            outcome = ". Those are clipped; if they are many, check the actions' units"
            warn(finding(clipped, "step", _BEYOND_BOUNDS, first_place, outcome))

    def _cast(
        self, piece: Piece, noun: str, leaf: Leaf, values: np.ndarray, count: int
    ) -> np.ndarray:
        """`count` values of a leaf in its dtype. Those that lose their meaning are counted."""
        shape = (count, *leaf.space.shape)
        if values.shape != shape:
            raise InputError(f"{piece.where(0)}: {noun} has the shape {values.shape}, not {shape}")
        with np.errstate(all="ignore"):
            cast = values.astype(leaf.space.dtype)
        is_wrong = ~np.isfinite(cast) if cast.dtype.kind == "f" else cast != values
        if leaf.is_choice:
            is_wrong = is_wrong | leaf.outside(cast)
        self._count(piece, f"with {noun} that is not in {leaf.space}", is_wrong)
        return cast

    def _count(self, piece: Piece, fault: str, is_wrong: np.ndarray) -> None:
        """Count the steps in which any entry of `is_wrong`, [steps, ...], is set."""
        if is_wrong.any():
            steps = np.flatnonzero(is_wrong.reshape(len(is_wrong), -1).any(axis=1))
            self._counts[fault] += len(steps)
            self._first_places.setdefault(fault, piece.where(int(steps[0])))


def _rounded_like_bounds(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    """`values` in the precision of the bounds, so that 0.1 is not beyond a float32's 0.1."""
    with np.errstate(over="ignore"):
        return values.astype(leaf.space.dtype) if leaf.space.dtype.kind == "f" else values


class _BatchWriter:
    """Gathers segments, and writes them as a batch whenever they take `file_bytes` of memory."""

    def __init__(
        self,
        storage: Storage,
        prefix: str,
        obs_leaves: Sequence[Leaf],
        action_leaves: Sequence[Leaf],
        file_bytes: int,
        is_held_out: bool,
    ) -> None:
        self.files: list[File] = []
        self._storage = storage
        self._prefix = prefix
        self._obs_leaves = obs_leaves
        self._action_leaves = action_leaves
        self._file_bytes = file_bytes
        self._is_held_out = is_held_out
        self._pieces: dict[int, Piece] = {}
        self._bytes = 0

    def add(self, number: int, piece: Piece) -> None:
        """Add a segment, whose `number` becomes its group id and its episode id."""
        self._pieces[number] = piece
        self._bytes += _PIECE_BYTES + sum(array.nbytes for array in (*piece.obs, *piece.actions))
        if self._bytes >= self._file_bytes:
            self.flush()

    def flush(self) -> None:
        """Write the gathered segments, if there are any, as one more of `files`."""
        if not self._pieces:
            return
        name = self._prefix + logs_name(len(self.files) + 1, self._is_held_out)
        batch = self._batch()
        self.files.append(self._storage.write(name, partial(batch.write, compression="auto")))
        self._pieces = {}
        self._bytes = 0

    def _batch(self) -> Batch:
        pieces = list(self._pieces.values())
        ids = np.array(list(self._pieces))
        lengths = np.array([len(piece.rewards) for piece in pieces])
        returns = np.array([piece.total for piece in pieces], float)  # None becomes NaN.
        rows: dict[Key, np.ndarray] = {
            ("group_id",): ids,
            ("episode_id",): ids,
            ("episode_return",): returns,
            ("end",): np.array([End[piece.end.upper()] for piece in pieces], np.int8),
        }
        steps: dict[Key, np.ndarray] = {
            ("reward",): np.concatenate([piece.rewards for piece in pieces]),
            ("loss_mask",): np.ones(lengths.sum(), bool),
        }
        for index, leaf in enumerate(self._obs_leaves):
            steps[leaf.key("obs")] = np.concatenate([piece.obs[index][:-1] for piece in pieces])
            rows[leaf.key("final_obs")] = np.stack([piece.obs[index][-1] for piece in pieces])
        for index, leaf in enumerate(self._action_leaves):
            steps[leaf.key("action")] = np.concatenate([piece.actions[index] for piece in pieces])
        offsets = offsets_of(torch.from_numpy(lengths))
        return Batch(nest(rows, len(pieces)), nest(steps, int(offsets[-1])), offsets)
