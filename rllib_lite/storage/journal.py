"""Writing a run's journal, the file of JSON lines that records all that the run has finished.

A line is written only after the files that it names are durable, so a crash never leaves a line
without its files. `store.py` decides what is written, and `history.py` reads it.

Waiting for the disk would take longer than a quick iteration does. So quick iterations are gathered
in a `CommitGroup`, which a thread writes while the run goes on.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rllib_lite.errors import DamagedFileError
from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage.base import Storage
from rllib_lite.storage.held import make_durable
from rllib_lite.storage.history import PROVISIONAL, Entry
from rllib_lite.storage.layout import JOURNAL, METRICS
from rllib_lite.storage.records import File, Progress, line_of


def entry_of(kind: str, **facts: object) -> Entry:
    """A journal entry of the present moment. `kind` is "run", "stage", "iteration" and so on."""
    # The kind comes first, since readers choose the lines to parse by how they begin.
    return {"kind": kind, "time": time.time(), **facts, "version": JOURNAL_VERSION}


class _Stage(NamedTuple):
    """A finished stage's entry, and the files to write with it."""

    entry: Entry
    files: Sequence[File]


class CommitGroup:
    """Finished stages and iterations that are not in the journal yet, with their files."""

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self.iterations: list[Entry] = []
        self._batches: list[File] = []
        self._checkpoints: dict[int, Sequence[File]] = {}
        self.was_tried = False
        """Whether writing the group has been begun before."""

    def __bool__(self) -> bool:
        return bool(self._stages or self.iterations)

    def add_stage(self, entry: Entry, files: Sequence[File]) -> None:
        """Add a stage of the iteration that is under way."""
        self._stages.append(_Stage(entry, files))

    def add_iteration(self, entry: Entry, progress: Progress) -> None:
        """Add the iteration that the latest stages belong to."""
        self.iterations.append(entry)
        self._batches += progress.batches
        self._checkpoints[progress.iteration] = progress.checkpoint.files
        # Any other file of its stages is either a scratch file or durable already.
        self._stages = [_Stage(stage.entry, ()) for stage in self._stages]

    def forget(self, until: int, pinned: Collection[int]) -> None:
        """Drop the stages and checkpoints up to the iteration `until`, but no `pinned` checkpoint.

        Pruning would delete those checkpoints at once, and nothing could then resume there.
        """
        self._stages = [stage for stage in self._stages if stage.entry["iteration"] > until]
        self._checkpoints = {
            iteration: files
            for iteration, files in self._checkpoints.items()
            if iteration > until or iteration in pinned
        }

    def files(self) -> list[File]:
        """All files that must be durable before the group's lines are written."""
        files = list(self._batches)
        for checkpoint_files in self._checkpoints.values():
            files += checkpoint_files
        for stage in self._stages:
            files += stage.files
        return files

    def lines(self) -> bytes:
        """The group's lines. An iteration without a checkpoint is marked as provisional."""
        entries = [stage.entry for stage in self._stages]
        written = {"written": time.time()}  # A batch that is newer than this has been touched.
        for entry in self.iterations:
            has_checkpoint = entry["iteration"] in self._checkpoints
            entries.append(entry | written | ({} if has_checkpoint else {PROVISIONAL: True}))
        return b"".join(line_of(entry) for entry in entries)

    def metrics_lines(self) -> bytes:
        """The group's lines of metrics.jsonl. Iteration 0 has none."""
        return b"".join(line_of(entry["metrics"]) for entry in self.iterations if entry["metrics"])


class Journal:
    """Appends to the journal in order, either at once or from a background thread."""

    def __init__(self, storage: Storage) -> None:
        self.group = CommitGroup()
        """What the next commit is going to write."""
        self.committed = -1
        """The last iteration that is known to be durable."""
        self._storage = storage
        self._unwritten: deque[CommitGroup] = deque()
        """Closed groups. One that fails stays here, so that no later line overtakes it."""
        self._unwritten_metrics = b""
        self._writer = ThreadPoolExecutor(1, "journal")
        self._pending: list[Future[None]] = []

    def append(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        """Write an entry after all that waits, and return it.

        Args:
            kind: The kind of entry, such as "run", "stage" or "status".
            named: The files that the entry names, which are made durable first.
            facts: The entry's other keys.
        """
        self.commit()
        entry = entry_of(kind, **facts)
        make_durable(self._storage, named)
        # A stage's line only saves work, and the next line that is flushed takes it along.
        self._storage.append(JOURNAL, line_of(entry), flush=kind != "stage")
        return entry

    def commit(self) -> None:
        """Write the present group and any earlier one, and wait until they are durable."""
        self.catch_up()
        self._close_group()
        self._write_groups()

    def commit_soon(self, then: Callable[[], None]) -> None:
        """Have the background thread write the present group, and call `then` if it succeeds."""

        def write() -> None:
            self._write_groups()
            then()

        self._close_group()
        self.afterwards(write)

    def afterwards(self, work: Callable[[], None]) -> None:
        """Do `work` in the background thread, before the next line is written."""
        self._pending.append(self._writer.submit(work))

    def catch_up(self) -> None:
        """Wait for all background work, and then raise its first error, if there was one."""
        errors = [future.exception() for future in self._pending]
        self._pending = []
        for error in errors:
            if error:
                raise error

    def give_up(self) -> None:
        """Drop what could not be written, as a kill would have."""
        self.group = CommitGroup()
        self._unwritten.clear()
        self._unwritten_metrics = b""

    def close(self) -> None:
        """Wait for the background work, and end the thread."""
        self._writer.shutdown()

    def _close_group(self) -> None:
        if self.group:
            self._unwritten.append(self.group)
            self.group = CommitGroup()

    def _write_groups(self) -> None:
        while self._unwritten:
            group = self._unwritten[0]
            if group.was_tried:
                self._check_stored_files(group)
            group.was_tried = True
            make_durable(self._storage, group.files())
            self._storage.append(JOURNAL, group.lines(), flush=bool(group.iterations))
            self._unwritten.popleft()
            if group.iterations:
                self.committed = group.iterations[-1]["iteration"]
                self._unwritten_metrics += group.metrics_lines()
        if self._unwritten_metrics:
            # A copy for people and their tools, which `RunStore.recover` rebuilds.
            self._storage.append(METRICS, self._unwritten_metrics, flush=False)
            self._unwritten_metrics = b""

    def _check_stored_files(self, group: CommitGroup) -> None:
        """Raise unless the files that are not held are intact. A failed copy is not repeated."""
        stored_files = [file for file in group.files() if file.content is None]
        for damage in self._storage.each(self._storage.damage, stored_files):
            if damage:
                raise DamagedFileError(damage)
