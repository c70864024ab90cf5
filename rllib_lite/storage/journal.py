"""Writing a run directory's journal: a line comes after the files that it names are durable."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage.base import Storage
from rllib_lite.storage.history import Entry
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.records import File, line_of


class Journal:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._writer = storage, ThreadPoolExecutor(1, "journal")
        self._under_way: list[Future[None]] = []

    def append(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        self.catch_up()
        self._write(entry := _entry(kind, facts), named)
        return entry

    def append_soon(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        """Wait for the disk in a thread, while the next stage works. Lines keep their order."""
        self._under_way.append(
            self._writer.submit(self._write, entry := _entry(kind, facts), named)
        )
        return entry

    def afterwards(self, work: Callable[[], None]) -> None:
        """Do `work` in the thread, before the next line is written."""
        self._under_way.append(self._writer.submit(work))

    def catch_up(self) -> None:
        under_way, self._under_way = self._under_way, []
        for error in [line.exception() for line in under_way]:
            if error:
                raise error

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, entry: Entry, named: Sequence[File]) -> None:
        self._storage.make_durable(named)
        # A stage's line only saves work, and the next line that is flushed takes it along.
        self._storage.append(JOURNAL, line_of(entry), flush=entry["kind"] != "stage")


def _entry(kind: str, facts: dict[str, object]) -> Entry:
    return {"kind": kind, "time": time.time(), **facts, "version": JOURNAL_VERSION}
