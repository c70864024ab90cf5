"""Writing a run directory's journal: a line comes after the files that it names are durable."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rllib_lite.runtime.files import JOURNAL, RunFiles
from rllib_lite.runtime.history import Entry
from rllib_lite.runtime.records import File


class Journal:
    def __init__(self, files: RunFiles) -> None:
        self._files, self._writer = files, ThreadPoolExecutor(1, "journal")
        self._under_way: list[Future[None]] = []

    def append(self, kind: str, named: Sequence[File] = (), **facts: Any) -> Entry:
        self.catch_up()
        self._write(entry := _entry(kind, facts), named)
        return entry

    def append_soon(self, kind: str, named: Sequence[File] = (), **facts: Any) -> Entry:
        """Wait for the disk in a thread, while the next stage works. Lines keep their order."""
        self._under_way.append(
            self._writer.submit(self._write, entry := _entry(kind, facts), named)
        )
        return entry

    def catch_up(self) -> None:
        under_way, self._under_way = self._under_way, []
        for error in [line.exception() for line in under_way]:
            if error:
                raise error

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, entry: Entry, named: Sequence[File]) -> None:
        self._files.make_durable(named)
        # A stage's line only saves work, and the next line that is flushed takes it along.
        append_line(self._files, JOURNAL, line_of(entry), flush=entry["kind"] != "stage")


def _entry(kind: str, facts: dict[str, Any]) -> Entry:
    return {"kind": kind, "time": time.time(), **facts}


def line_of(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def append_line(files: RunFiles, name: str, line: bytes, *, flush: bool) -> None:
    with files.writing(name), (files.root / name).open("a+b", buffering=0) as file:
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\0\n" + line  # Spoil a torn line for good: readers have passed it over.
        try:
            while line:
                line = line[file.write(line) :]
            if flush:
                os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
