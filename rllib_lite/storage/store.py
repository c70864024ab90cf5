"""The owner of a run directory: the only writer of its journal, and the only one to delete."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from rllib_lite.config.sections.operation import StorageConfig
from rllib_lite.errors import DamagedFileError, Error, counted
from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.history import Entry, History, read_entries, stored_iterations
from rllib_lite.storage.journal import Journal
from rllib_lite.storage.records import Ending, File, Metrics, Progress, Result, Status, line_of
from rllib_lite.storage.recovery import (
    DamagedBatch,
    damaged_batches,
    last_sound_iteration,
    with_its_checkpoint,
)
from rllib_lite.storage.retention.pins import pin_reasons
from rllib_lite.storage.retention.pruning import batches_kept, prune

_log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)


class RunStore:
    """Holds only the present in memory, so a long run costs no more than a short one.

    `reread` is how many earlier iterations' batches an iteration reads again.
    """

    def __init__(self, history: History, keep: StorageConfig, reread: int) -> None:
        self.storage: Storage = history.storage
        self.status: Entry = history.status
        self.progress: Progress | None = None
        self.ending: Ending | None = None
        """How the run ended earlier at the iteration where it stands, if it did."""
        self.remade_until = -1
        """The end of the stretch being redone after a fall-back, where files may well be gone."""
        self.earlier_batches: deque[tuple[File, ...]] = deque(maxlen=reread)
        """The batches of the latest `reread` iterations."""
        self.damaged_batches: list[DamagedBatch] = []
        """Those that `recover` found. Each is to be remade or given up before training goes on."""
        self._keep = keep
        self._reread = reread
        self._journal = Journal(self.storage)
        self._stages: dict[str, Entry] = {}
        self._finished_at: set[int] = set()
        self._unpinned: set[int] = set()

    def close(self) -> None:
        self._journal.close()

    def declare(self, **facts: object) -> None:
        """Record the settings and inputs with which the run goes on from here."""
        self._append("run", (), version=JOURNAL_VERSION, **facts)
        self.status = self.status | {"status": "running"}

    def rewind(self, iteration: int) -> None:
        """Record that `iteration` and all later ones no longer count."""
        self._append("rewind", iteration=iteration)
        self.status = self.status | {"status": "running"}

    def recover(self, history: History | None = None, *, trains_on: bool = True) -> None:
        """Stand at the last sound checkpoint. Batches that are damaged never cost one.

        Without a `history`, damage has just been met, and every batch in use is read.
        """
        self._journal.catch_up()
        doubted = 0 if history else self._reread + 1
        history = history or History(self.storage)
        iteration, findings = last_sound_iteration(history, trains_on)
        _warn_of_falling_back(iteration, findings)
        last = max(history.iterations, default=-1)
        if iteration != last:
            self.rewind(iteration + 1)
            self.remade_until = last
        self.progress = history.progress(iteration)
        self.ending = history.results.get(iteration)
        self._finished_at = {ending.iteration for ending in history.endings}
        self._unpinned = history.unpinned
        self._read_stages(iteration)
        lines = [line_of(line) for line in history.metrics()[: max(iteration, 0)]]
        self.storage.write(layout.METRICS, b"".join(lines))
        self._find_batches(history, doubted)
        if not trains_on and iteration == last:
            _warn_of_unneeded(self.damaged_batches)
            self.damaged_batches = []
        if self.progress and not self.ending:  # A kill may have come before the last pruning.
            self._prune(self.progress)

    def _find_batches(self, history: History, doubted: int) -> None:
        """Note the batches that training reads again, and those that are damaged."""
        self.earlier_batches.clear()
        self.damaged_batches = []
        if not self.progress:
            return
        iteration = self.progress.iteration
        first_batch = self.progress.checkpoint.first_batch
        first_in_use = max(iteration - self._reread + 1, first_batch)
        for number in range(first_in_use, iteration + 1):
            batches = history.iterations[number]["progress"]["batches"]
            self.earlier_batches.append(tuple(File(**batch) for batch in batches))

        last = max(history.iterations)
        kept = batches_kept(self._keep, self._reread) or last
        first_kept = max(last - kept + 1, history.inputs.pruned + 1, first_batch)
        expected = range(min(first_kept, first_in_use), iteration + 1)
        recent = iteration - self._keep.keep_checkpoints
        damaged = damaged_batches(history, expected, min(recent, iteration - doubted))
        stored = set(stored_iterations(self.storage)) if damaged else set()
        for batch in damaged:
            is_worth_remaking = batch.iteration > recent or batch.iteration >= first_in_use
            if is_worth_remaking and batch.iteration - 1 in stored:
                batch = with_its_checkpoint(history, batch)
            self.damaged_batches.append(batch)

    def go_on_without(self, lost: Sequence[DamagedBatch]) -> None:
        """Give up the damaged batches that could not be remade, and tell the user what it costs."""
        assert self.progress
        self.damaged_batches = []
        iteration = self.progress.iteration
        if not lost or lost[-1].iteration <= iteration - self._reread:
            _warn_of_unneeded(lost)
            return
        first_batch = lost[-1].iteration + 1
        checkpoint = self.progress.checkpoint.model_copy(update={"first_batch": first_batch})
        self.progress = self.progress.model_copy(update={"checkpoint": checkpoint})
        while len(self.earlier_batches) > iteration + 1 - first_batch:
            self.earlier_batches.popleft()
        _log.warning(
            "%s. The run goes on from its checkpoint without the steps of the iterations up to "
            "%d, so it will not end on the weights of an undisturbed one.",
            _describe(lost),
            first_batch - 1,
        )

    def recorded(self, kind: type[R], key: str) -> R | None:
        """The result of the stage that finished under `key`, whatever became of its files."""
        entry = self._stages.get(key)
        return kind(**entry["result"], cached=True) if entry else None

    def has_recorded(self, iteration: int) -> bool:
        return any(entry["iteration"] == iteration for entry in self._stages.values())

    def record(self, stage: str, iteration: int, result: Result, *, wait: bool) -> None:
        entry = {"stage": stage, "iteration": iteration, "key": result.key}
        append = self._append if wait else self._journal.append_soon
        self._stages[result.key] = append(
            "stage", result.files, **entry, result=result.model_dump()
        )

    def commit(self, progress: Progress, metrics: Metrics | None = None) -> None:
        """Finish an iteration. What it makes needless is deleted only after that is durable."""
        number = progress.iteration
        checkpoint = progress.checkpoint
        for damage in self.storage.each(self.storage.damage, checkpoint.files):
            if damage:
                raise DamagedFileError(damage)
        self._append(
            "iteration",
            [checkpoint.behind] if checkpoint.behind else [],
            iteration=number,
            progress=progress.model_dump(),
            metrics=metrics,
        )
        self.progress = progress
        self.ending = None
        self.earlier_batches.append(progress.batches)
        self._stages = {
            key: entry for key, entry in self._stages.items() if entry["iteration"] >= number
        }
        if metrics:  # A copy for people and their tools, which `recover` rebuilds.
            self.storage.append(layout.METRICS, line_of(metrics), flush=False)
        self.storage.housekeep(lambda: self._prune(progress), self._journal.afterwards)

    def set_status(self, status: Status, **facts: object) -> None:
        self.status = self._append("status", (), status=status, **facts)

    def _append(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        try:
            return self._journal.append(kind, named, **facts)
        except Error:  # A stage whose files or line could not be written has not finished.
            self._read_stages(self.progress.iteration if self.progress else 0)
            raise

    def _read_stages(self, since: int) -> None:
        entries = read_entries(self.storage, "stage", since=since)
        self._stages = {entry["key"]: entry for entry in entries}

    def _prune(self, progress: Progress) -> None:
        pins = pin_reasons(progress, self._finished_at, self._unpinned)
        prune(self.storage, progress.iteration, self._keep, self._reread, pins)


def _warn_of_falling_back(iteration: int, findings: Sequence[str]) -> None:
    if not findings:
        return
    damage = "; ".join(findings[:3])
    if len(findings) > 3:
        damage += f"; and {len(findings) - 3:,} more"
    where = "the start" if iteration < 0 else f"the checkpoint of iteration {iteration}"
    _log.warning("%s. Falling back to %s and remaking what follows.", damage, where)


def _warn_of_unneeded(lost: Sequence[DamagedBatch]) -> None:
    if lost:
        _log.warning("%s. The run does not need that, and keeps its checkpoints.", _describe(lost))


def _describe(lost: Sequence[DamagedBatch]) -> str:
    if len(lost) == 1:
        return lost[0].damage
    return f"{lost[0].damage}, and {counted(len(lost) - 1, 'later file')} in that folder too"
