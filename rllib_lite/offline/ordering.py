"""From a table's rows, in any order, to stretches of steps that follow one another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from rllib_lite.errors import InputError
from rllib_lite.offline.base import Ending, finding, warn

_ORDER = "sort them, or say in offline.columns.step which column gives their order"
_GAP = 1.5
"""Times the usual distance between two steps."""


@dataclass(frozen=True)
class Rows:
    """What is kept in memory of every row, each [rows]."""

    number: np.ndarray
    """Its position among all rows, as they were read."""
    file: np.ndarray
    episode: np.ndarray
    """The rank of its label among all, or NaN."""
    step: np.ndarray
    starts: np.ndarray
    """Whether a flag marks the row as the first of an episode."""
    terminated: np.ndarray
    truncated: np.ndarray
    has_obs: np.ndarray
    has_action: np.ndarray
    is_complete: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Rows":
        return Rows(*(getattr(self, field.name)[rows] for field in fields(self)))


class Stretch(NamedTuple):
    episode: int
    steps: np.ndarray
    """The `number` of each step's row."""
    after: int | None
    """That of the row which has the observation after the last step, if there is one."""
    end: Ending
    is_whole: bool


class Ordering:
    """`roles` are those that the table has columns for, and `place` names a row by its number."""

    def __init__(self, roles: set[str], place: Callable[[int], str]) -> None:
        self._roles, self._place = roles, place
        self._resumed = np.zeros(0, int)
        """First rows of a file that may go on with the last file's episode."""

    def stretches(self, rows: Rows) -> Iterator[Stretch]:
        count, rows = len(rows.number), self._numbered(rows)
        is_placed = np.isfinite(rows.episode + rows.step)
        lost, rows = rows.number[~is_placed], rows[is_placed]
        rows = rows[np.lexsort((rows.step, rows.episode))]
        is_last = np.diff(rows.episode, append=np.inf) > 0
        is_first, distance = np.roll(is_last, 1), np.diff(rows.step, append=np.inf)
        self._refuse(
            rows.number[~is_last & (distance == 0)],
            "with the episode and the step of another",
            "give each episode its own id. Files that each count anew go in a list in offline.data",
        )
        is_gap, is_late = _gaps(rows.step, distance, is_first, is_last)
        is_late |= np.isin(rows.number, self._resumed)
        # A last row may have nothing but the observation that the episode ended on.
        is_closing = is_last & ~is_first & rows.has_obs & ~rows.has_action
        is_final = np.where(np.roll(is_closing, -1), ~is_gap, is_last & ~is_closing)
        terminated, truncated = (
            own | (np.roll(own & is_closing, -1) & is_final)
            for own in (rows.terminated, rows.truncated)
        )
        self._refuse(
            rows.number[(terminated | truncated) & ~is_last & ~np.roll(is_closing, -1)],
            "after whose end the episode goes on",
            "give each episode its own id",
        )
        missing = np.concatenate([lost, rows.number[~rows.is_complete & ~is_closing]])
        if 2 * len(missing) > count:
            self._refuse(missing, "with a value missing", "that is most, so check offline.columns")
        self._warn(missing, "row", "with a missing or infinite value", "Those are left out")
        gaps = rows.number[np.roll(is_gap, 1) | is_late]
        self._warn(gaps, "gap", "in the steps of an episode", "No transition spans one")
        if self._roles & {"terminated", "truncated", "done", "episode_start"}:
            endless = rows.number[is_final & ~terminated & ~truncated]
            self._warn(endless, "episode", "with no end", "Those count as cut off")
        else:
            truncated = is_final

        is_joined = ~is_last & ~is_gap & np.roll(rows.has_obs, -1)
        is_step = rows.is_complete & (is_joined | terminated | ("next_obs" in self._roles))
        goes_on = is_step & is_joined & np.roll(is_step, -1)
        starts, lasts = (
            np.flatnonzero(is_step & ~np.roll(goes_on, 1)),
            np.flatnonzero(is_step & ~goes_on),
        )
        for start, last in zip(starts.tolist(), lasts.tolist(), strict=True):
            after = last + 1 if is_joined[last] else None
            # A truncated row whose outcome is not logged gives only its observation.
            is_cut_short = truncated[last] or (
                after and truncated[after] and rows.is_complete[after]
            )
            end: Ending = (
                "terminated" if terminated[last] else "truncated" if is_cut_short else "cut"
            )
            is_whole = is_first[start] and not is_late[start] and end != "cut"
            steps = rows.number[start : last + 1]
            yield Stretch(
                int(rows.episode[start]), steps, after and rows.number[after], end, is_whole
            )

    def _numbered(self, rows: Rows) -> Rows:
        """With an episode and a step for each, where the table has no column for that."""
        if {"episode", "step"} <= self._roles:
            return rows
        is_new = np.diff(rows.file, prepend=-1) > 0
        if "episode" in self._roles:
            known = np.flatnonzero(np.isfinite(rows.episode))
            starts = known[is_new[known] | (np.diff(rows.episode[known], prepend=-1) != 0)]
            pairs = rows.episode * (rows.file.max() + 1) + rows.file
            again = np.delete(starts, np.unique(pairs[starts], return_index=True)[1])
            self._refuse(again, "apart from the rest of their episode", _ORDER)
            is_open = np.roll(~rows.terminated & ~rows.truncated, 1)
            self._resumed = np.flatnonzero(
                is_new & is_open & (np.diff(rows.episode, prepend=-1) == 0)
            )
            return replace(rows, episode=pairs, step=rows.number.astype(float))
        is_new |= rows.starts | np.roll(rows.terminated | rows.truncated, 1)
        if "step" not in self._roles:
            return replace(
                rows, episode=is_new.cumsum().astype(float), step=rows.number.astype(float)
            )
        falls = (np.diff(rows.step, prepend=np.nan) <= 0) & ~is_new
        self._refuse(
            np.flatnonzero(falls & (rows.step > np.fmin.reduce(rows.step))),
            "out of order",
            "sort them, or say in offline.columns.episode which column tells episodes apart",
        )
        return replace(rows, episode=(is_new | falls).cumsum().astype(float))

    def _refuse(self, numbers: np.ndarray, what: str, way_out: str) -> None:
        if len(numbers):
            first = self._place(numbers.min())
            raise InputError(finding(len(numbers), "row", what, first, f"; {way_out}"))

    def _warn(self, numbers: np.ndarray, noun: str, what: str, outcome: str) -> None:
        if len(numbers):
            warn(finding(len(numbers), noun, what, self._place(numbers.min()), f". {outcome}"))


def _gaps(
    step: np.ndarray, distance: np.ndarray, is_first: np.ndarray, is_last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows after which steps are missing, and the first rows before which some are."""
    inside = distance[~is_last]
    usual = np.quantile(inside, 0.25, method="lower") if len(inside) else 1
    firsts = step[is_first]
    begins = firsts.min(initial=np.inf)
    is_counted_anew = 2 * (firsts == begins).sum() > len(firsts)  # Otherwise it is a clock.
    return ~is_last & (distance > _GAP * usual), is_first & (step > begins) & is_counted_anew
