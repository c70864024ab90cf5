"""A flag by which one thread stops others that are waiting for the cluster.

Ctrl-C and Prefect's Cancel interrupt only the main thread, and the members of a parallel sweep are
other threads. The main thread sets this flag, and every loop that waits for Ray checks it.
"""


class StopFlag:
    """A request to stop, which stays set. A flag that nobody sets has no effect."""

    def __init__(self) -> None:
        self._interrupt: BaseException | None = None

    def set(self, interrupt: BaseException) -> None:
        """Make `check` raise `interrupt` from now on, in whichever thread calls it."""
        self._interrupt = interrupt

    def check(self) -> None:
        """Raise the interrupt if the flag is set."""
        if self._interrupt:
            raise self._interrupt
