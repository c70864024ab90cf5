"""The owner of a run directory: the only writer of its journal, and the only one to delete.

The pipeline calls `recover` when it opens a run, `record` after each stage and `commit` after each
iteration. The recorded stages are the cache that lets a resumed run skip finished work. Quick
iterations are not waited for, and reach the journal in groups, about once a second.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from rllib_lite.config.sections.operation import StorageConfig
from rllib_lite.errors import DamagedFileError, Error, counted
from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.history import Entry, History, read_entries
from rllib_lite.storage.journal import Journal, entry_of
from rllib_lite.storage.records import Ending, File, Metrics, Progress, Result, Status, line_of
from rllib_lite.storage.recovery import (
    DamagedBatch,
    damaged_batches,
    last_sound_iteration,
    with_its_checkpoint,
)
from rllib_lite.storage.retention.pins import OPPONENT, pin_reasons
from rllib_lite.storage.retention.pruning import (
    batches_kept,
    prune,
    remove_uncommitted,
    stored_iterations,
)

_log = logging.getLogger(__name__)
R = TypeVar("R", bound=Result)
GROUP_SECONDS = 1.0
"""How long quick iterations are gathered for one commit, and so about what a kill costs."""
_LARGEST_CHECKED_AGAIN = 2**28
"""A commit reads a checkpoint's files once more, up to this size. For the shards of a large model,
that would take this one process longer than it took all learners to write them."""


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
        self._recent_pools: deque[Collection[int]] = deque(maxlen=keep.keep_checkpoints)
        """The pools of the kept checkpoints, from any of which the run may have to go on."""
        self._committed_at = time.monotonic()
        self._pruned_after = -1
        """The iteration at which the run was last pruned."""

    @property
    def committed(self) -> int:
        """The last iteration that is durable. `progress` may be ahead of it."""
        return self._journal.committed

    def write_waiting(self) -> None:
        """Make all that has been recorded durable now."""
        self._journal.commit()
        self._committed_at = time.monotonic()
        progress = self.progress
        if progress and self._pruned_after < progress.iteration == self.committed:
            self.storage.housekeep(self._pruning(progress), self._journal.afterwards)

    def catch_up(self) -> None:
        """Wait for the commit that a thread is writing, if there is one."""
        self._journal.catch_up()

    def settle(self) -> None:
        """Write what waits if that is possible, and otherwise give it up, as a kill would."""
        with contextlib.suppress(Error):
            self._journal.catch_up()
        try:
            self.write_waiting()
        except Error:
            self._journal.give_up()

    def close(self) -> None:
        """Write what waits, and end the journal's thread."""
        with contextlib.closing(self._journal):
            self.settle()

    def declare(self, **facts: object) -> None:
        """Record the settings and inputs with which the run goes on from here."""
        self._append("run", (), version=JOURNAL_VERSION, **facts)
        self.status = self.status | {"status": "running"}

    def rewind(self, iteration: int) -> None:
        """Record that `iteration` and all later ones no longer count."""
        self._append("rewind", iteration=iteration)
        self.status = self.status | {"status": "running"}

    def recover(self, history: History | None = None, *, trains_on: bool = True) -> None:
        """Go to the last intact checkpoint, and find the damaged batches.

        Those cost a checkpoint only if its learner's state is to be rebuilt from them.

        Args:
            history: The journal as just read. Leave it out when damage has just been met: the
                journal is then read again, and so is every batch in use.
            trains_on: Whether more training follows. If not, a run that has ended needs only its
                weights.
        """
        self._journal.commit()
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
        self._recent_pools.clear()
        for number in range(iteration - self._keep.keep_checkpoints + 1, iteration + 1):
            earlier = history.progress(number)
            self._recent_pools.append(list(earlier.checkpoint.pool) if earlier else ())
        self._read_stages(iteration)
        # The stages of the next iteration may be recorded, and their files are then used again.
        remove_uncommitted(self.storage, history.furthest + 1)
        metrics = history.metrics()[: max(iteration, 0)]
        self.storage.write(layout.METRICS, b"".join(line_of(line) for line in metrics))
        self._find_batches(history, doubted_iterations)
        if not trains_on and iteration == last:
            _warn_of_unneeded(self.damaged_batches)
            self.damaged_batches = []
        self._journal.committed = iteration
        self._pruned_after = iteration
        if self.progress and not self.ending:  # A kill may have come before the last pruning.
            self._pruning(self.progress)()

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

    def record(self, stage: str, iteration: int, result: R, *, wait: bool) -> R:
        """Record a finished stage under `result.key`, and return the result to go on with.

        Without `wait`, its line and its files are left to the next commit.
        """
        facts = {
            "stage": stage,
            "iteration": iteration,
            "key": result.key,
            "result": result.model_dump(),
        }
        if wait:
            self._stages[result.key] = self._append("stage", result.files, **facts)
            return result.without_contents()
        entry = entry_of("stage", **facts)
        self._journal.group.add_stage(entry, result.files)
        self._stages[result.key] = entry
        return result

    def commit(self, progress: Progress, metrics: Metrics | None = None, *, wait: bool) -> None:
        """Finish an iteration. What it makes needless is deleted only after that is durable.

        Without `wait`, the iteration joins a commit group. If the last commit is over a second ago,
        a thread now writes that group.
        """
        iteration = progress.iteration
        stored_files = [
            file
            for file in progress.checkpoint.own_files
            if file.content is None and file.size <= _LARGEST_CHECKED_AGAIN
        ]
        for damage in self.storage.each(self.storage.damage, stored_files):
            if damage:
                raise DamagedFileError(damage)
        is_due = time.monotonic() - self._committed_at >= GROUP_SECONDS
        if is_due:
            self._journal.catch_up()  # So that a slow disk holds the run up, and fills no memory.

        entry = entry_of(
            "iteration", iteration=iteration, progress=progress.model_dump(), metrics=metrics
        )
        self._recent_pools.append(list(progress.checkpoint.pool))
        group = self._journal.group
        group.add_iteration(entry, progress)
        group.forget(iteration - self._keep.keep_checkpoints, self._pins(progress))
        self.progress = progress
        self.ending = None
        self.earlier_batches.append(tuple(batch.without_content() for batch in progress.batches))
        self._stages = {
            key: entry for key, entry in self._stages.items() if entry["iteration"] >= iteration
        }
        if wait:
            self.write_waiting()
        elif is_due:
            self._committed_at = time.monotonic()
            self._journal.commit_soon(then=self._pruning(progress))

    def set_status(self, status: Status, **facts: object) -> None:
        """Record the run's status, with `facts` such as the reason or the final evaluation."""
        self.status = self._append("status", (), status=status, **facts)

    def _append(self, kind: str, named: Sequence[File] = (), **facts: object) -> Entry:
        self.write_waiting()
        return self._journal.append(kind, named, **facts)

    def _read_stages(self, since: int) -> None:
        entries = read_entries(self.storage, "stage", since=since)
        self._stages = {entry["key"]: entry for entry in entries}

    def _pins(self, progress: Progress) -> dict[int, list[str]]:
        former = {iteration: [OPPONENT] for pool in self._recent_pools for iteration in pool}
        return former | pin_reasons(progress, self._finished_at, self._unpinned)

    def _pruning(self, progress: Progress) -> Callable[[], None]:
        """The work of deleting what is needless once `progress` is durable."""
        iteration = progress.iteration
        finished = range(min(self._pruned_after + 1, iteration), iteration + 1)
        self._pruned_after = iteration
        pins = self._pins(progress)
        rebuild = progress.checkpoint.rebuild
        return partial(prune, self.storage, finished, self._keep, self._reread, pins, rebuild)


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
