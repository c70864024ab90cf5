"""Where a run stands and how long it has left, in one line."""

import collections
from collections.abc import Mapping
from datetime import timedelta
from typing import Any


class Pace:
    def __init__(self, total: int) -> None:
        self._total = total
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=20)
        self._return: float | None = None

    def describe(self, metrics: Mapping[str, Any], *, in_all: bool = False) -> str:
        """Call it for every iteration. `in_all` adds the number of steps so far."""
        self._recent.append((metrics["seconds"], metrics["steps"]))
        seconds, steps = map(sum, zip(*self._recent, strict=True))
        left = (self._total - metrics["iteration"]) * seconds / len(self._recent)
        if metrics["episode_return"] is not None:
            self._return = metrics["episode_return"]
        parts = [
            f"{metrics['iteration']}/{self._total}",
            f"{metrics['env_steps']:,} steps" if in_all else "",
            f"held-out loss {metrics['held_out_loss']:.4g}"
            if "held_out_loss" in metrics
            else "return " + ("-" if self._return is None else f"{self._return:.4g}"),
            f"{steps / max(seconds, 1e-9):,.0f} steps/s",
            f"kept {metrics['groups_kept']}/{metrics['groups']}" if "groups" in metrics else "",
            f"{timedelta(seconds=round(left))} left",
        ]
        return (", " if in_all else "  ").join(part for part in parts if part)
