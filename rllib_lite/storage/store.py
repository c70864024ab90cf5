"""The owner of a run directory: the only writer of its journal, and the only one to delete.

The pipeline calls `recover` when it opens a run, `record` after each stage and `commit` after each
iteration. The recorded stages are the cache that lets a resumed run skip finished work.
"""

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
    """Records a run's progress. It holds only the present in memory, however long the run is.

    Args:
        history: The journal as it was read when the run was opened.
        keep: The settings that say how many checkpoints and batches pruning keeps.
        reread: How many earlier iterations' batches an iteration reads again, as it does to rebuild
            a replay buffer.
    """

    def __init__(self, history: History, keep: StorageConfig, reread: int) -> None:
        self.storage: Storage = history.storage
        self.status: Entry = history.status
        """The latest `status` entry of the journal."""
        self.progress: Progress | None = None
        """Where the run stands. None before `recover`, and until iteration 0 is committed."""
        self.ending: Ending | None = None
        """How the run ended earlier at the iteration where it stands, if it did."""
        self.remade_until = -1
        """The last iteration to redo after a fall-back. Up to it, files may well be gone."""
        self.earlier_batches: deque[tuple[File, ...]] = deque(maxlen=reread)
        """The batches of the latest `reread` iterations."""
        self.damaged_batches: list[DamagedBatch] = []
        """The batches that `recover` found damaged, to be remade or given up before training."""
        self._keep = keep
        self._reread = reread
        self._journal = Journal(self.storage)
        self._stages: dict[str, Entry] = {}
        """The entries of the latest finished stages, by cache key."""
        self._finished_at: set[int] = set()
        self._unpinned: set[int] = set()

    def close(self) -> None:
        """Wait for the journal's background work, and end its thread."""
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
        """Go to the last intact checkpoint, and find the damaged batches, which never cost one.

        Args:
            history: The journal as just read. Leave it out when damage has just been met: the
                journal is then read again, and so is every batch in use.
            trains_on: Whether more training follows. If not, a run that has ended needs only its
                weights.
        """
        self._journal.catch_up()
        doubted_iterations = 0
        if history is None:
            doubted_iterations = self._reread + 1
            history = History(self.storage)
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
        metrics = history.metrics()[: max(iteration, 0)]
        self.storage.write(layout.METRICS, b"".join(line_of(line) for line in metrics))
        self._find_batches(history, doubted_iterations)
        if not trains_on and iteration == last:
            _warn_of_unneeded(self.damaged_batches)
            self.damaged_batches = []
        if self.progress and not self.ending:  # A kill may have come before the last pruning.
            self._prune(self.progress)

    def _find_batches(self, history: History, doubted_iterations: int) -> None:
        """Note the batches that training reads again, and those that are damaged.

        The batches of the last `doubted_iterations` are read even if they look untouched.
        """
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
        iterations_kept = batches_kept(self._keep, self._reread) or last
        first_kept = max(last - iterations_kept + 1, history.inputs.pruned + 1, first_batch)
        expected = range(min(first_kept, first_in_use), iteration + 1)
        checkpoints_pruned_until = iteration - self._keep.keep_checkpoints
        trusted_until = min(checkpoints_pruned_until, iteration - doubted_iterations)
        damaged = damaged_batches(history, expected, trusted_until)
        stored = set(stored_iterations(self.storage)) if damaged else set()
        for batch in damaged:
            is_recent = batch.iteration > checkpoints_pruned_until
            is_worth_remaking = is_recent or batch.iteration >= first_in_use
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
        """Whether any stage of `iteration` is among the latest that have finished."""
        return any(entry["iteration"] == iteration for entry in self._stages.values())

    def record(self, stage: str, iteration: int, result: Result, *, wait: bool) -> None:
        """Record a finished stage under `result.key`. Without `wait`, a thread writes the line."""
        append = self._append if wait else self._journal.append_soon
        self._stages[result.key] = append(
            "stage",
            result.files,
            stage=stage,
            iteration=iteration,
            key=result.key,
            result=result.model_dump(),
        )

    def commit(self, progress: Progress, metrics: Metrics | None = None) -> None:
        """Finish an iteration. What it makes needless is deleted only after that is durable."""
        iteration = progress.iteration
        checkpoint = progress.checkpoint
        for damage in self.storage.each(self.storage.damage, checkpoint.files):
            if damage:
                raise DamagedFileError(damage)
        self._append(
            "iteration",
            [checkpoint.behind] if checkpoint.behind else [],
            iteration=iteration,
            progress=progress.model_dump(),
            metrics=metrics,
        )
        self.progress = progress
        self.ending = None
        self.earlier_batches.append(progress.batches)
        self._stages = {
            key: entry for key, entry in self._stages.items() if entry["iteration"] >= iteration
        }
        if metrics:  # A copy for people and their tools, which `recover` rebuilds.
            self.storage.append(layout.METRICS, line_of(metrics), flush=False)
        self.storage.housekeep(lambda: self._prune(progress), self._journal.afterwards)

    def set_status(self, status: Status, **facts: object) -> None:
        """Record the run's status, with `facts` such as the reason or the final evaluation."""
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
    target = "the start" if iteration < 0 else f"the checkpoint of iteration {iteration}"
    _log.warning("%s. Falling back to %s and remaking what follows.", damage, target)


def _warn_of_unneeded(lost: Sequence[DamagedBatch]) -> None:
    if lost:
        _log.warning("%s. The run does not need that, and keeps its checkpoints.", _describe(lost))


def _describe(lost: Sequence[DamagedBatch]) -> str:
    if len(lost) == 1:
        return lost[0].damage
    return f"{lost[0].damage}, and {counted(len(lost) - 1, 'later file')} in that folder too"
