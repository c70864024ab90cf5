"""How often a learner writes a large optimiser state, so that writing takes little of the time."""

import contextlib
import time
from collections.abc import Iterator


class Pacing:
    """Spaces out a piece of work, so that it takes at most `share` of the time.

    It goes by how long the work took the last time. The first time is always due.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._due_at = -float("inf")

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed since the work was last done."""
        return time.monotonic() >= self._due_at

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Time the work, which the block does."""
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        self._due_at = started + seconds / self._share
