"""The clock behind `train_seconds`, which starts with the first collection."""

import contextlib
import time
from collections.abc import Iterator


class Clock:
    """A stopwatch that times each iteration as a lap, and can be paused for evaluations."""

    def __init__(self) -> None:
        self._lap_start: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running."""
        if self._lap_start is None:
            self._lap_start = time.perf_counter()

    def lap(self) -> float:
        """Return the seconds since the last lap or the start, and begin a new lap."""
        now = time.perf_counter()
        seconds = 0.0 if self._lap_start is None else now - self._lap_start
        self._lap_start = now
        return seconds

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time inside the `with` block out of the present lap."""
        started = time.perf_counter()
        try:
            yield
        finally:
            if self._lap_start is not None:
                self._lap_start += time.perf_counter() - started
