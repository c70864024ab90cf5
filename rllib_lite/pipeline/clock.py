"""The clock behind `train_seconds`, which starts with the first collection."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    def __init__(self) -> None:
        self._since: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running."""
        self._since = self._since or time.perf_counter()

    def lap(self) -> float:
        """The seconds since the last lap, or since the start."""
        before, self._since = self._since, time.perf_counter()
        return self._since - (before or self._since)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            if self._since:
                self._since += time.perf_counter() - started
