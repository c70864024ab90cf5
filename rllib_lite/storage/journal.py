"""Writing a run's journal, the file of JSON lines that records all that the run has finished.

A line is written only after the files that it names are durable, so a crash never leaves a line
without its files. `store.py` decides what is written, and `history.py` reads it.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage.base import Storage
from rllib_lite.storage.history import Entry
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.records import File, line_of


class Journal:
    """Appends entries to the journal in order, either at once or from a background thread."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._writer = ThreadPoolExecutor(1, "journal")
        self._pending: list[Future[None]] = []

    def append(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        """Write an entry after all earlier ones, and return it.

        Args:
            kind: The kind of entry, such as "run", "stage" or "iteration".
            named: The files that the entry names, which are made durable first.
            facts: The entry's other keys.
        """
        self.catch_up()
        entry = _entry(kind, facts)
        self._write(entry, named)
        return entry

    def append_soon(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        """Like `append`, but a thread waits for the disk while the next stage works."""
        entry = _entry(kind, facts)
        self._pending.append(self._writer.submit(self._write, entry, named))
        return entry

    def afterwards(self, work: Callable[[], None]) -> None:
        """Do `work` in the background thread, before the next line is written."""
        self._pending.append(self._writer.submit(work))

    def catch_up(self) -> None:
        """Wait for all background work, and then raise its first error, if there was one."""
        pending = self._pending
        self._pending = []
        errors = [future.exception() for future in pending]
        for error in errors:
            if error:
                raise error

    def close(self) -> None:
        """Wait for the background work, and end the thread."""
        self._writer.shutdown()

    def _write(self, entry: Entry, named: Sequence[File]) -> None:
        self._storage.make_durable(named)
        # A stage's line only saves work, and the next line that is flushed takes it along.
        self._storage.append(JOURNAL, line_of(entry), flush=entry["kind"] != "stage")


def _entry(kind: str, facts: dict[str, object]) -> Entry:
    # The kind comes first, since readers choose the lines to parse by how they begin.
    return {"kind": kind, "time": time.time(), **facts, "version": JOURNAL_VERSION}
