"""The owner of a run directory: the only writer of its journal, and the only one to delete."""

from __future__ import annotations

import contextlib
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rllib_lite.config import Config
from rllib_lite.config.loading import config_text
from rllib_lite.errors import DamagedFileError, Error, InputError
from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.runtime import files as layout
from rllib_lite.runtime.datasets import prepare_data
from rllib_lite.runtime.files import RunFiles
from rllib_lite.runtime.history import RUN_VERSION, Entry, History, read_entries
from rllib_lite.runtime.identity import refuse_changes
from rllib_lite.runtime.journal import Journal, append_line, line_of
from rllib_lite.runtime.lock import LOCK, hold_lock
from rllib_lite.runtime.records import File, Metrics, Progress, Result, RunData, Status
from rllib_lite.runtime.recovery import last_sound_iteration

R = TypeVar("R", bound=Result)


class RunStore:
    """Holds only the present in memory, so a long run costs no more than a short one."""

    def __init__(self, root: Path, config: Config) -> None:
        self.files, self._config = RunFiles(root), config
        self._journal = Journal(self.files)
        self.start: File | None = None
        self.data = RunData()
        self.progress: Progress | None = None
        self.last_status: Entry = {}
        """The status entry that the previous owner left."""
        self.remade_until = -1
        """The end of the stretch being redone after a fall-back, where files may well be gone."""
        self.earlier_batches: deque[tuple[File, ...]] = deque(
            maxlen=config.dynamics.history - 1 if config.dynamics else 0
        )
        """Of the latest iterations, as far back as the next one reads."""
        self._stages: dict[str, Entry] = {}

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        root: Path,
        config: Config,
        from_run: Path | None,
        vet: Callable[[Problem | None], None],
        own_data: bool = False,
    ) -> Iterator[RunStore]:
        """Lock `root`, and start a run there or go back to its last sound checkpoint.

        `vet` gets the run's first problem. If it refuses, a new directory is removed again.
        With `own_data`, a run goes on with its copy of a data set that has since changed.
        """
        is_new, is_run = not root.exists(), (root / layout.JOURNAL).is_file()
        source = History.of(from_run) if from_run and not is_run else None
        if source:
            source.checkpoint()
        with contextlib.ExitStack() as stack:
            try:
                root.mkdir(parents=True, exist_ok=True)
                if not is_run and {path.name for path in root.iterdir()} - {LOCK, "lost+found"}:
                    raise InputError(
                        f"{root} holds other files and no {layout.JOURNAL}, so it is not a run "
                        "directory; give a new or empty folder"
                    )
                stack.enter_context(hold_lock(root))
                (root / layout.JOURNAL).touch()
            except OSError as error:
                raise InputError(
                    f"cannot use {root} as a run directory: {error.strerror}"
                ) from None
            store = cls(root, config)
            stack.callback(store._journal.close)
            try:
                store._adopt(History(root), from_run, own_data)
                problems = store.data.training
                vet(ProblemTable(root / problems.file.path)[0] if problems else None)
            except InputError:
                if is_new:
                    shutil.rmtree(root, ignore_errors=True)
                raise
            yield store

    def _adopt(self, history: History, from_run: Path | None, own_data: bool) -> None:
        root, config = self.files.root, self._config
        if history.settings.get("champion"):
            raise InputError(
                f"{root} is a champion, which never changes; to train on from its weights, give "
                f"another --run-dir and --from {root}"
            )
        origin = str(from_run.resolve()) if from_run else None
        self.last_status = history.status
        # A run that stored no batch may take other settings: the old ones may be why it did not.
        begun = any(entry["stage"] == "persist" for entry in read_entries(root, "stage"))
        if begun:
            refuse_changes(history.config, config, root)
            if origin not in (None, history.settings["from"]):
                raise InputError(
                    f"{root} holds a run that did not start from {from_run}; leave --from out "
                    "to continue it, or give another --run-dir"
                )
        if begun or not from_run:
            origin, self.start = history.settings.get("from"), history.start
        else:
            source = History.of(from_run)
            self.start = self.files.write(
                layout.START, source.files.read(source.checkpoint().state)
            )

        if begun and own_data and all(map(self.files.intact, history.data.files)):
            self.data = history.data
        else:
            self.data = prepare_data(self.files, config, history.data if begun else None)
        settings: dict[str, Any] = {
            "config": config.model_dump(mode="json"),
            "from": origin,
            "start": self.start and self.start.model_dump(),
            "data": self.data.model_dump(),
        }
        if any(history.settings.get(name, ...) != value for name, value in settings.items()):
            if history.iterations and not begun:
                self._journal.append("rewind", iteration=0)
                history.iterations.clear()
            self._journal.append("run", version=RUN_VERSION, **settings)
            self.last_status = self.last_status | {"status": "running"}
        self.files.write(layout.CONFIG, config_text(config).encode())
        for name in self.files.names(layout.SCRATCH):
            if layout.iteration_of(name) is None:
                self.files.remove(f"{layout.SCRATCH}/{name}")
        self.recover(history)

    def recover(self, history: History | None = None) -> None:
        """Stand at the last iteration from which the run can go on."""
        if history is None:
            self._journal.catch_up()
            history = History(self.files.root)
            if not all(map(self.files.intact, self.data.files)):
                self.data = prepare_data(self.files, self._config, self.data)
        needed = self.earlier_batches.maxlen or 0
        iteration = last_sound_iteration(history, self._config.storage, needed)
        if history.iterations and iteration != max(history.iterations):
            self._journal.append("rewind", iteration=iteration + 1)
            self.remade_until = max(history.iterations)
            self.last_status = self.last_status | {"status": "running"}
        self.progress = history.progress(iteration)
        self._read_stages(iteration)
        kept = [entry for number, entry in history.iterations.items() if 0 < number <= iteration]
        self.earlier_batches.clear()
        for entry in kept[max(len(kept) - needed, 0) :]:
            self.earlier_batches.append(Progress(**entry["progress"]).batches)
        self.files.write(layout.METRICS, b"".join(line_of(entry["metrics"]) for entry in kept))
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
        for file in progress.checkpoint.files:
            if not self.files.intact(file):
                raise DamagedFileError(self.files.damage(file))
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
            append_line(self.files, layout.METRICS, line_of(metrics), flush=False)
        self._prune(progress)

    def set_status(self, status: Status, **facts: Any) -> None:
        self._append("status", status=status, **facts)

    def _append(self, kind: str, named: Sequence[File] = (), **facts: Any) -> Entry:
        try:
            return self._journal.append(kind, named, **facts)
        except Error:  # A stage whose files or line could not be written has not finished.
            self._read_stages(self.progress.iteration if self.progress else 0)
            raise

    def _read_stages(self, since: int) -> None:
        entries = read_entries(self.files.root, "stage", since=since)
        self._stages = {entry["key"]: entry for entry in entries}

    def _prune(self, progress: Progress) -> None:
        storage, files = self._config.storage, self.files
        for folder, keep in (
            (layout.CHECKPOINTS, storage.keep_checkpoints),
            (layout.IMAGINED, storage.keep_checkpoints),
            (layout.ROLLOUTS, storage.keep_rollouts),
            (layout.SCRATCH, 0),
        ):
            for name in files.names(folder) if keep is not None else ():
                number = layout.iteration_of(name)
                best = folder == layout.CHECKPOINTS and number == progress.best_iteration
                if number is not None and number <= progress.iteration - (keep or 0) and not best:
                    files.remove(f"{folder}/{name}")
