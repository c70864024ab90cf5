"""`Episode`, an episode in play, and the row fields that episodes give a batch.

The players of both kinds of agent use these, so that their batches have the same columns.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from rllib_lite.agents.chunks import INFO, KEYS_LEFT_OUT, TEXTS, Chunk, info_keys_kept
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import End, Key
from rllib_lite.envs.contract import Info, as_number
from rllib_lite.envs.slots import CUT_OFF
from rllib_lite.problems.table import Problem

_MAX_INFO_DEPTH = 8
"""Mappings that are nested deeper than this in `info` are left out."""


@dataclass
class Episode:
    """An episode in an environment slot, and what its earlier trajectory segments add up to."""

    id: int
    group: int
    seed: int
    """The seed that the environment is reset with."""
    problem: Problem | None = None
    length: int = 0
    total: float = 0.0
    """The return so far."""
    actions: list[np.ndarray] = field(default_factory=list)
    """The actions of the segments that a batch's end cut off, from which it can be replayed."""
    env_index: int = 0
    """Which of the run's environments plays it, if that is fixed, as it is in steps mode.

    A batch is sorted by this and then by `id`, so that joining the collectors' batches gives the
    batch that a single collector would have made."""


def episode_fields(episodes: list[Episode]) -> dict[Key, np.ndarray]:
    """The row fields that say which episode each row is from, and its return and length so far."""
    return {
        ("group_id",): np.array([episode.group for episode in episodes]),
        ("episode_id",): np.array([episode.id for episode in episodes]),
        ("seed",): np.array([episode.seed for episode in episodes]),
        ("episode_return",): np.array([episode.total for episode in episodes]),
        ("episode_length",): np.array([episode.length for episode in episodes]),
    }


def info_fields(
    infos: list[dict[str, float]], always: Collection[str] = ()
) -> dict[Key, np.ndarray]:
    """A column for each key of `infos`, with NaN where a row lacks it.

    Only the most frequent keys get one, beside our own and those that the caller `always` needs.
    """
    counts = Counter(name for info in infos for name in info)
    names = info_keys_kept(counts, always=("success", CUT_OFF, *always))
    fields: dict[Key, np.ndarray] = {}
    for name in names:
        fields["info", name] = np.array([info.get(name, np.nan) for info in infos])
    if len(names) < len(counts):
        kept_names = set(names)
        left_out = [len(info.keys() - kept_names) for info in infos]
        fields["info", KEYS_LEFT_OUT] = np.array(left_out, float)
    return fields


def _scalars(info: Info, prefix: str, depth_left: int) -> Iterator[tuple[str, float]]:
    """Each number in `info`, with its dotted path as its name."""
    for name, value in info.items():
        if isinstance(value, Mapping):
            if depth_left > 0:
                yield from _scalars(value, f"{prefix}{name}.", depth_left - 1)
            continue
        number = as_number(value)
        if number is not None:
            yield f"{prefix}{name}", number


def scalars_of(info: Info) -> dict[str, float]:
    """The numbers in `info`, by their dotted paths."""
    return dict(_scalars(info, "", _MAX_INFO_DEPTH)) if info else {}


def row_info(
    info: Info, episode: Episode, end: End, success_return: float | None
) -> dict[str, float]:
    """The scalars of a step's `info`, with `success` if the episode ends and that can be told.

    Args:
        info: What the environment returned with a trajectory segment's last step.
        episode: The segment's episode, whose total already includes that step.
        end: Why the segment ends.
        success_return: The return from which an episode is a success, if `info` has neither
            `success` nor `is_success`.
    """
    scalars = scalars_of(info)
    if end == End.CUT:
        return scalars
    if "is_success" in scalars:
        scalars.setdefault("success", scalars["is_success"])
    elif success_return is not None:
        scalars.setdefault("success", float(episode.total >= success_return))
    return scalars


def finished_episodes(batch: Batch) -> Chunk:
    """The results of the episodes that end in `batch`. Success is NaN where it is unknown."""
    rows = batch.rows
    ended = rows["end"].numpy() != End.CUT
    columns = {
        "episode_id": rows["episode_id"].numpy()[ended],
        "problem_id": batch.text["problem_id"][ended],
        "seed": rows["seed"].numpy()[ended],
        "return": rows["episode_return"].numpy()[ended],
        "length": rows["episode_length"].numpy()[ended],
        "success": np.full(ended.sum(), np.nan),
        "cut_off": np.zeros(ended.sum(), bool),
    }
    for name in TEXTS:
        if name in batch.text:
            columns[name] = batch.text[name][ended]
    for name, values in rows.get("info", {}).items():
        if name == CUT_OFF:
            columns["cut_off"] = values.numpy()[ended] == 1
        else:
            columns[INFO + name] = values.numpy()[ended]
        if name == "success":
            columns["success"] = values.numpy()[ended]
    return columns
