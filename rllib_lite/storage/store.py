"""The owner of a run directory: the only writer of its journal, and the only one to delete."""

from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from rllib_lite.config.schema import StorageConfig
from rllib_lite.errors import DamagedFileError, Error
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.history import RUN_VERSION, Entry, History, read_entries
from rllib_lite.storage.journal import Journal
from rllib_lite.storage.records import File, Metrics, Progress, Result, Status, line_of
from rllib_lite.storage.recovery import batches_kept, last_sound_iteration

R = TypeVar("R", bound=Result)


class RunStore:
    """Holds only the present in memory, so a long run costs no more than a short one.

    `reread` is how many earlier iterations' batches an iteration reads again.
    """

    def __init__(self, history: History, keep: StorageConfig, reread: int) -> None:
        self.storage: Storage = history.storage
        self.status: Entry = history.status
        self.progress: Progress | None = None
        self.remade_until = -1
        """The end of the stretch being redone after a fall-back, where files may well be gone."""
        self.earlier_batches: deque[tuple[File, ...]] = deque(maxlen=reread)
        """The batches of the latest `reread` iterations."""
        self._keep, self._journal = keep, Journal(self.storage)
        self._stages: dict[str, Entry] = {}

    def close(self) -> None:
        self._journal.close()

    def declare(self, **facts: object) -> None:
        """Record the settings and inputs with which the run goes on from here."""
        self._append("run", (), version=RUN_VERSION, **facts)
        self.status = self.status | {"status": "running"}

    def rewind(self, iteration: int) -> None:
        """Record that `iteration` and all later ones no longer count."""
        self._append("rewind", iteration=iteration)
        self.status = self.status | {"status": "running"}

    def recover(self, history: History | None = None, *, trains_on: bool = True) -> None:
        """Stand at the last iteration from which the run can go on.

        Without a `history`, that is after damage was met.
        """
        self._journal.catch_up()
        reread = self.earlier_batches.maxlen or 0
        doubted, history = 0 if history else reread + 1, history or History(self.storage)
        iteration = last_sound_iteration(history, self._keep, reread, trains_on, doubted)
        if history.iterations and iteration != max(history.iterations):
            self.rewind(iteration + 1)
            self.remade_until = max(history.iterations)
        self.progress = history.progress(iteration)
        self._read_stages(iteration)
        kept = [entry for number, entry in history.iterations.items() if 0 < number <= iteration]
        self.earlier_batches.clear()
        for entry in kept[max(len(kept) - reread, 0) :]:
            self.earlier_batches.append(Progress(**entry["progress"]).batches)
        self.storage.write(layout.METRICS, b"".join(line_of(entry["metrics"]) for entry in kept))
        if self.progress:
            self._prune(self.progress)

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
        for damage in filter(
            None, self.storage.each(self.storage.damage, progress.checkpoint.files)
        ):
            raise DamagedFileError(damage)
        self._append(
            "iteration",
            [behind] if (behind := progress.checkpoint.behind) else [],
            iteration=number,
            progress=progress.model_dump(),
            metrics=metrics,
        )
        self.progress = progress
        self.earlier_batches.append(progress.batches)
        self._stages = {
            k: entry for k, entry in self._stages.items() if entry["iteration"] >= number
        }
        if metrics:  # A copy for people and their tools, which `recover` rebuilds.
            self.storage.append(layout.METRICS, line_of(metrics), flush=False)
        if self.storage.is_remote:  # It takes a dozen requests.
            self._journal.afterwards(lambda: self._prune(progress))
        else:
            self._prune(progress)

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
        batches = batches_kept(self._keep, self.earlier_batches.maxlen or 0)
        # Listing thousands of batches takes longer than a quick iteration.
        is_due = batches and progress.iteration % (batches // 100 + 1) == 0
        needless = []
        for folder, keep in (
            (layout.CHECKPOINTS, self._keep.keep_checkpoints),
            (layout.IMAGINED, self._keep.keep_checkpoints),
            (layout.ROLLOUTS, batches if is_due else None),
            (layout.SCRATCH, 0),
        ):
            for name in self.storage.names(folder) if keep is not None else ():
                number = layout.iteration_of(name)
                best = folder == layout.CHECKPOINTS and number == progress.best_iteration
                if number is not None and number <= progress.iteration - (keep or 0) and not best:
                    needless.append(f"{folder}/{name}")
        self.storage.remove(*needless)
