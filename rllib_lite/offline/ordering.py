"""Putting a table's rows, which may come in any order, into trajectory segments.

Only the rows' episodes, step numbers and flags are looked at, all at once as arrays.
`offline/tables.py` then fetches the observations, actions and rewards of each segment.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from rllib_lite.errors import InputError
from rllib_lite.offline.base import Ending, finding, warn

_GAP_FACTOR = 1.5
"""Steps are missing between two rows that are over this many times the usual distance apart."""


@dataclass(frozen=True)
class Rows:
    """What is kept in memory of every row. Each field is an array of shape [rows]."""

    number: np.ndarray
    """The row's position among all rows, as they were read."""
    file: np.ndarray
    episode: np.ndarray
    """The rank of the row's episode id among all ids, or NaN if it has none."""
    step: np.ndarray
    """The row's step number or time."""
    starts: np.ndarray
    """Whether a flag marks the row as the first of an episode."""
    terminated: np.ndarray
    truncated: np.ndarray
    has_obs: np.ndarray
    has_action: np.ndarray
    is_complete: np.ndarray
    """Whether the row has every value and flag that is read."""

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(*[getattr(self, field.name)[rows] for field in fields(self)])


class Segment(NamedTuple):
    """The rows of steps that follow one another in an episode."""

    episode: int
    steps: np.ndarray
    """The `number` of each step's row."""
    after: int | None
    """The `number` of the row that has the observation after the last step, if there is one."""
    end: Ending
    is_whole: bool
    """Whether the segment is its episode from start to end."""


class _Positions(NamedTuple):
    """Where each of the sorted rows stands in its episode. Each field is a boolean array."""

    is_first: np.ndarray
    is_last: np.ndarray
    gap_follows: np.ndarray
    """Whether steps are missing between this row and the episode's next."""
    starts_late: np.ndarray
    """Whether this is an episode's first row, and steps are missing before it."""
    is_closing: np.ndarray
    """Whether this is a last row with nothing but the observation that the episode ended on."""
    is_final_step: np.ndarray
    """Whether this row has the last action of its episode."""


class Ordering:
    """Finds the segments of one table, and refuses or reports what is wrong with its order.

    Args:
        roles: The roles that the table has columns for.
        place: Names a row by its `number`, for messages.
    """

    def __init__(self, roles: set[str], place: Callable[[int], str]) -> None:
        self._roles = roles
        self._place = place
        self._resumed = np.zeros(0, int)
        """First rows of a file that may go on with the last file's episode."""

    def segments(self, rows: Rows) -> Iterator[Segment]:
        """The table's segments, in the order of their episodes and steps."""
        row_count = len(rows.number)
        rows = self._with_episodes_and_steps(rows)
        is_placed = np.isfinite(rows.episode + rows.step)
        unplaced = rows.number[~is_placed]
        rows = rows[is_placed]
        rows = rows[np.lexsort((rows.step, rows.episode))]
        positions = self._positions(rows)

        terminated = _with_closing_flags(rows.terminated, positions)
        truncated = _with_closing_flags(rows.truncated, positions)
        self._refuse(
            rows.number[
                (terminated | truncated) & ~positions.is_last & ~_next(positions.is_closing)
            ],
            "after whose end the episode goes on",
            "give each episode its own id",
        )
        self._report_missing(rows, positions, unplaced, row_count)
        if self._roles & {"terminated", "truncated", "done", "episode_start"}:
            endless = rows.number[positions.is_final_step & ~terminated & ~truncated]
            self._warn(endless, "episode", "with no end", "Those count as cut off")
        else:
            truncated = positions.is_final_step
        rows = replace(rows, terminated=terminated, truncated=truncated)
        yield from _split(rows, positions, has_next_obs="next_obs" in self._roles)

    def _positions(self, rows: Rows) -> _Positions:
        """Locate rows that are sorted by episode and step. Refuses two in the same place."""
        is_last = np.diff(rows.episode, append=np.inf) > 0
        is_first = _previous(is_last)
        distance = np.diff(rows.step, append=np.inf)
        self._refuse(
            rows.number[~is_last & (distance == 0)],
            "with the episode and the step of another",
            "give each episode its own id. Files that each count anew go in a list in offline.data",
        )
        gap_follows = _gaps(distance, is_last)
        starts_late = _late_starts(rows.step, is_first) | np.isin(rows.number, self._resumed)
        is_closing = is_last & ~is_first & rows.has_obs & ~rows.has_action
        is_final_step = np.where(_next(is_closing), ~gap_follows, is_last & ~is_closing)
        return _Positions(is_first, is_last, gap_follows, starts_late, is_closing, is_final_step)

    def _report_missing(
        self, rows: Rows, positions: _Positions, unplaced: np.ndarray, row_count: int
    ) -> None:
        """Warn of missing values and steps. `unplaced` are the rows with no episode or step."""
        incomplete = rows.number[~rows.is_complete & ~positions.is_closing]
        missing = np.concatenate([unplaced, incomplete])
        if 2 * len(missing) > row_count:
            self._refuse(missing, "with a value missing", "that is most, so check offline.columns")
        self._warn(missing, "row", "with a missing or infinite value", "Those are left out")
        after_gaps = rows.number[_previous(positions.gap_follows) | positions.starts_late]
        self._warn(after_gaps, "gap", "in the steps of an episode", "No transition spans one")

    def _with_episodes_and_steps(self, rows: Rows) -> Rows:
        """The rows with an episode and a step each, where the table has no column for that."""
        if {"episode", "step"} <= self._roles:
            return rows
        begins_file = np.diff(rows.file, prepend=-1) > 0
        if "episode" in self._roles:
            return self._with_steps_in_file_order(rows, begins_file)
        begins_episode = begins_file | rows.starts | _previous(rows.terminated | rows.truncated)
        if "step" not in self._roles:
            episodes = begins_episode.cumsum().astype(float)
            return replace(rows, episode=episodes, step=rows.number.astype(float))
        # A step that does not rise begins a new episode, provided that it is the lowest of all.
        falls = (np.diff(rows.step, prepend=np.nan) <= 0) & ~begins_episode
        lowest_step = np.fmin.reduce(rows.step)
        self._refuse(
            np.flatnonzero(falls & (rows.step > lowest_step)),
            "out of order",
            "sort them, or say in offline.columns.episode which column tells episodes apart",
        )
        return replace(rows, episode=(begins_episode | falls).cumsum().astype(float))

    def _with_steps_in_file_order(self, rows: Rows, begins_file: np.ndarray) -> Rows:
        """Number the steps of a table that has only episode ids. An id holds within its file."""
        episodes = rows.episode * (rows.file.max() + 1) + rows.file
        # The rows of an episode must stand together, so each episode may begin only once.
        with_id = np.flatnonzero(np.isfinite(rows.episode))
        id_changes = np.diff(rows.episode[with_id], prepend=-1) != 0
        beginnings = with_id[begins_file[with_id] | id_changes]
        _, first_beginnings = np.unique(episodes[beginnings], return_index=True)
        self._refuse(
            np.delete(beginnings, first_beginnings),
            "apart from the rest of their episode",
            "sort them, or say in offline.columns.step which column gives their order",
        )
        follows_unended = _previous(~rows.terminated & ~rows.truncated)
        has_same_id = np.diff(rows.episode, prepend=-1) == 0
        self._resumed = np.flatnonzero(begins_file & follows_unended & has_same_id)
        return replace(rows, episode=episodes, step=rows.number.astype(float))

    def _refuse(self, numbers: np.ndarray, fault: str, way_out: str) -> None:
        """Raise if `numbers` names any row."""
        if len(numbers):
            first = self._place(numbers.min())
            raise InputError(finding(len(numbers), "row", fault, first, f"; {way_out}"))

    def _warn(self, numbers: np.ndarray, noun: str, fault: str, outcome: str) -> None:
        """Warn if `numbers` names any row."""
        if len(numbers):
            warn(finding(len(numbers), noun, fault, self._place(numbers.min()), f". {outcome}"))


def _split(rows: Rows, positions: _Positions, has_next_obs: bool) -> Iterator[Segment]:
    """Cut the sorted rows into segments wherever an episode ends or a step is missing."""
    obs_follows = ~positions.is_last & ~positions.gap_follows & _next(rows.has_obs)
    # A row is a step only if its outcome is known.
    is_step = rows.is_complete & (obs_follows | rows.terminated | has_next_obs)
    step_follows = is_step & obs_follows & _next(is_step)
    firsts = np.flatnonzero(is_step & ~_previous(step_follows))
    lasts = np.flatnonzero(is_step & ~step_follows)
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        after = None
        is_truncated = rows.truncated[last]
        if obs_follows[last]:
            after = rows.number[last + 1]
            # A truncated row whose outcome is not logged gives only its observation.
            if rows.truncated[last + 1] and rows.is_complete[last + 1]:
                is_truncated = True
        end: Ending = "cut"
        if rows.terminated[last]:
            end = "terminated"
        elif is_truncated:
            end = "truncated"
        is_whole = positions.is_first[first] and not positions.starts_late[first] and end != "cut"
        yield Segment(int(rows.episode[first]), rows.number[first : last + 1], after, end, is_whole)


def _with_closing_flags(flags: np.ndarray, positions: _Positions) -> np.ndarray:
    """`flags`, where a flag on a closing row also counts for the step before it."""
    return flags | (_next(flags & positions.is_closing) & positions.is_final_step)


def _gaps(distance: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """The rows after which steps are missing, given each row's `distance` to the next."""
    within_episodes = distance[~is_last]
    # The lower quartile is the usual distance even where most distances span a gap.
    usual = np.quantile(within_episodes, 0.25, method="lower") if len(within_episodes) else 1
    return ~is_last & (distance > _GAP_FACTOR * usual)


def _late_starts(step: np.ndarray, is_first: np.ndarray) -> np.ndarray:
    """The first rows of episodes before which steps are missing."""
    first_steps = step[is_first]
    lowest = first_steps.min(initial=np.inf)
    # Unless most episodes begin with the same number, the column is a clock and shows nothing.
    is_counted_anew = 2 * (first_steps == lowest).sum() > len(first_steps)
    return is_first & (step > lowest) & is_counted_anew


def _previous(values: np.ndarray) -> np.ndarray:
    """For each row, the value of the row before it. The first row gets the last one's."""
    return np.roll(values, 1)


def _next(values: np.ndarray) -> np.ndarray:
    """For each row, the value of the row after it. The last row gets the first one's."""
    return np.roll(values, -1)
