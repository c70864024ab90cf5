"""Where a run stands and how long it has left, in one line."""

import collections
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

_RECENT_ITERATIONS = 20
"""The speed and the time left are estimated from this many of the latest iterations."""


class Pace:
    """Words the progress of a run of `total` iterations, for the terminal, a notebook or a log."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._seconds: collections.deque[float] = collections.deque(maxlen=_RECENT_ITERATIONS)
        self._steps: collections.deque[int] = collections.deque(maxlen=_RECENT_ITERATIONS)
        self._last_return: float | None = None

    def describe(self, metrics: Mapping[str, Any], *, in_all: bool = False) -> str:
        """The line for the iteration of `metrics`. Call this for every iteration, shown or not.

        `in_all` adds the number of steps so far, and puts commas between the parts.
        """
        self._seconds.append(metrics["seconds"])
        self._steps.append(metrics["steps"])
        if metrics["episode_return"] is not None:
            self._last_return = metrics["episode_return"]
        seconds = sum(self._seconds)
        steps_per_second = sum(self._steps) / max(seconds, 1e-9)
        seconds_left = (self._total - metrics["iteration"]) * seconds / len(self._seconds)

        parts = [f"{metrics['iteration']}/{self._total}"]
        if in_all:
            parts.append(f"{metrics['env_steps']:,} steps")
        if "held_out_loss" in metrics:
            parts.append(f"held-out loss {metrics['held_out_loss']:.4g}")
        elif self._last_return is None:
            parts.append("return -")
        else:
            parts.append(f"return {self._last_return:.4g}")
        parts.append(f"{steps_per_second:,.0f} steps/s")
        if "groups" in metrics:
            parts.append(f"kept {metrics['groups_kept']}/{metrics['groups']}")
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        separator = ", " if in_all else "  "
        return separator.join(parts)
