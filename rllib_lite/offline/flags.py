"""From a table's flag columns to the rows on which episodes start and end."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rllib_lite.offline.column_names import END_FLAGS

FLAGS = (*END_FLAGS, "episode_start")
"""The roles of the columns of a flags array. It is [rows, 4], with NaN for a blank cell."""


class Boundaries(NamedTuple):
    """Boolean arrays with an entry for each row, in the order of the files."""

    starts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def endings(flags: np.ndarray, roles: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """The terminated rows and the truncated rows. `done` is whichever the table does not have."""
    terminated, truncated, done, _ = np.abs(flags.T) > 0
    if "terminated" in roles:
        return terminated, truncated | done
    return done & ~truncated, truncated


def unknown_flags(flags: np.ndarray) -> np.ndarray:
    """Which cells are missing. A blank flag is false, unless its column spells false out."""
    return np.isnan(flags) & (flags == 0).any(0)


def ends_come_from_starts(roles: Collection[str]) -> bool:
    """Whether only `episode_start` shows where an episode terminates."""
    return "episode_start" in roles and not {"terminated", "done"} & set(roles)


def boundaries(flags: np.ndarray, files: np.ndarray, roles: Collection[str]) -> Boundaries:
    """Where the episodes of a whole table start and end. `files` has each row's file number."""
    terminated, truncated = endings(flags, roles)
    start_column = FLAGS.index("episode_start")
    starts = np.abs(flags[:, start_column]) > 0
    if ends_come_from_starts(roles):
        # In Stable-Baselines3, a row's episode_starts is the `done` of the row before it.
        is_done = np.append(starts[1:] & (np.diff(files) == 0), False)
        terminated = is_done & ~truncated
    may_start = unknown_flags(flags)[:, start_column]
    return Boundaries(starts | may_start, terminated, truncated)


def minari_padding(ends: Boundaries, episodes: np.ndarray, is_zero: np.ndarray) -> np.ndarray:
    """The rows that hold only the final observation of an episode, in a table from Minari.

    Minari stores that observation after the flagged row, and fills the other cells with zeros.

    Args:
        ends: The table's boundaries.
        episodes: Each row's episode.
        is_zero: For each row, whether its action and its reward are zero.
    """
    is_end = ends.terminated | ends.truncated
    follows_end = np.append(False, is_end[:-1] & (np.diff(episodes) == 0))
    return follows_end & is_zero & ~is_end
