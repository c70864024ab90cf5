"""Reading a run directory's journal. Takes no lock, so it is safe while the run goes on."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from rllib_lite.config import Config
from rllib_lite.config.loading import stored_config
from rllib_lite.errors import DamagedFileError, InputError, in_brief
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.layout import CHECKPOINTS, JOURNAL, JOURNAL_PART, iteration_of, state_name
from rllib_lite.storage.places import Location, followed, place
from rllib_lite.storage.records import (
    Checkpoint,
    Evaluation,
    File,
    Metrics,
    Progress,
    RunData,
    RunInputs,
    Summary,
)

RUN_VERSION = 2
Entry = dict[str, Any]
_ITERATION = re.compile(rb'"iteration": (\d+)')


def read_entries(storage: Storage, *kinds: str, since: int = 0) -> Iterator[Entry]:
    """The journal's entries of the given kinds, less those of iterations before `since`.

    A line that a crash tore is passed over.
    """
    # Each line starts with its kind and soon names its iteration, so few need be parsed.
    starts = tuple(f'{{"kind": "{kind}"'.encode() for kind in kinds)
    for line in _journal_lines(storage):
        if not (line.startswith(starts) and line.endswith(b"\n")):
            continue
        if since and (named := _ITERATION.search(line)) and int(named[1]) < since:
            continue
        if entry := _parsed(line):
            yield entry


def _journal_lines(storage: Storage) -> Iterator[bytes]:
    """A journal that has been in a bucket begins by naming its older parts."""
    lines, parts = storage.lines(JOURNAL), []
    for line in lines:
        if line.startswith(JOURNAL_PART):
            parts.append(line)
            continue
        yield from _lines_of(storage, parts) if parts else ()
        parts = []
        yield line
    yield from _lines_of(storage, parts) if parts else ()


def _lines_of(storage: Storage, parts: list[bytes]) -> Iterator[bytes]:
    try:
        for content in storage.each(storage.read, map(File.model_validate_json, parts)):
            yield from content.splitlines(keepends=True)
    except (DamagedFileError, ValidationError) as error:
        raise damaged_journal(storage, in_brief(error)) from None


def _parsed(line: bytes) -> Entry | None:
    # Pydantic's parser is the faster, but refuses a path that is not valid Unicode.
    for parse in (from_json, json.loads):
        try:
            return parse(line)
        except ValueError:
            continue
    return None


def batches_since(storage: Storage, first: int, until: int) -> list[File]:
    """Those of iteration `first` and on, short of `until`. Holds no more of the journal."""
    found = {
        entry["iteration"]: [File(**batch) for batch in entry["progress"]["batches"]]
        for entry in read_entries(storage, "iteration", since=first)
    }
    return [batch for number in range(first, until) for batch in found[number]]


def stored_states(storage: Storage) -> list[int]:
    """The iterations whose state file is there, in order, whatever the journal says."""
    numbers = (iteration_of(name) for name in storage.names(CHECKPOINTS))
    return [
        number
        for number in numbers
        if number is not None
        if "state.safetensors" in storage.names(f"{CHECKPOINTS}/{number:06}")
    ]


def damaged_journal(storage: Storage, how: str) -> InputError:
    way_out = "give another --run-dir"
    if states := stored_states(storage):
        way_out += f" and --from {storage.root / state_name(states[-1])} to start from its weights"
    return InputError(
        f"{storage.root / JOURNAL} is damaged: {how}. Nothing was changed. Restore it from a "
        f"copy, or {way_out}"
    )


class History:
    """What the journal says at one moment."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        # First, so that a run which ends during the reading is not taken for interrupted.
        self._live = storage.is_held()
        self.settings: Entry = {}
        self.status: Entry = {"status": "running"}
        self.iterations: dict[int, Entry] = {}
        """The entries of finished iterations, in order. Iteration 0 is the first weights."""
        self.furthest = -1
        """The highest iteration that was ever finished, also if the run has gone back since."""
        self.checked_at = 0.0
        """When the last attempt began, which was just after its batches had been checked."""
        with self._readable():
            for entry in read_entries(storage, "run", "status", "iteration", "rewind"):
                self._take(entry)

    def _take(self, entry: Entry) -> None:
        if entry["kind"] == "run":
            self._check_version(entry["version"])
            self.settings, self.status = entry, {"status": "running"}
        elif entry["kind"] == "status":
            self.status = entry
            if entry["status"] == "running":
                self.checked_at = entry.get("time", 0)
        else:
            while self.iterations and next(reversed(self.iterations)) >= entry["iteration"]:
                self.iterations.popitem()
            if entry["kind"] == "iteration":
                self.iterations[entry["iteration"]] = entry
                self.furthest = max(self.furthest, entry["iteration"])

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValidationError):
            raise damaged_journal(self.storage, "a line of it has been altered") from None

    @classmethod
    def of(cls, run_dir: Location) -> History:
        # Followed once, since a champion may be switched between two reads.
        root = followed((run_dir := place(run_dir)).absolute())
        if not (history := cls(storage_at(root))).settings:
            if stored_states(history.storage):
                raise damaged_journal(history.storage, "it does not say which run this is")
            inside = sorted(path.parent.name for path in root.glob(f"*/{JOURNAL}"))
            raise InputError(
                f"{run_dir} is not a run directory: "
                + (f"it has no readable {JOURNAL}" if root.exists() else "it does not exist")
                + (f". The runs inside it are {', '.join(inside[:10])}" if inside else "")
            )
        return history

    def _check_version(self, version: int) -> None:
        if version > RUN_VERSION:
            raise InputError(
                f"{self.storage.root} has run format version {version}, and this rllib-lite reads "
                f"up to {RUN_VERSION}; upgrade rllib-lite"
            )

    @cached_property
    def config(self) -> Config:
        with self._readable():
            return stored_config(self.settings["config"])

    @cached_property
    def inputs(self) -> RunInputs:
        with self._readable():
            return RunInputs.model_validate(self.settings)

    @cached_property
    def has_begun(self) -> bool:
        """Whether it has stored a batch. Until then it takes any settings: the old may be why."""
        stages = read_entries(self.storage, "stage")
        return self.furthest > 0 or any(entry.get("stage") == "persist" for entry in stages)

    @property
    def data(self) -> RunData:
        return self.inputs.data

    def progress(self, iteration: int | None = None) -> Progress | None:
        """Where the run stood after `iteration`, by default its last."""
        if iteration is None:
            iteration = next(reversed(self.iterations), -1)
        entry = self.iterations.get(iteration)
        with self._readable():
            return Progress(**entry["progress"]) if entry else None

    @property
    def final_evaluation(self) -> Evaluation | None:
        """The evaluation that ended the run, if it has ended."""
        return Evaluation(**final) if (final := self.status.get("evaluation")) else None

    def metrics(self) -> list[Metrics]:
        return [entry["metrics"] for number, entry in self.iterations.items() if number]

    def points(self, metric: str, against: str = "env_steps") -> list[tuple[float, float]]:
        """A metric wherever it has a value. That of an evaluation begins at the first weights."""
        lines = self.metrics()
        pairs = [(0, line.get(f"start_{metric}")) for line in lines[:1]]
        every = [*pairs, *((line[against] or 0, line.get(metric)) for line in lines)]
        return [(x, y) for x, y in every if y is not None]

    def checkpoint(self, *, best: bool = False) -> Checkpoint:
        progress = self.progress()
        if progress and best:
            if progress.best_iteration is None:
                raise InputError(
                    f"{self.storage.root} has had no periodic evaluation, so it has no best "
                    "checkpoint; take the last one"
                )
            progress = self.progress(progress.best_iteration)
        if not progress:
            raise InputError(f"{self.storage.root} has no checkpoint yet; train it first")
        return progress.checkpoint

    def summary(self) -> Summary:
        progress, status = self.progress(), self.status["status"]
        if status == "running" and not self._live:
            status = "interrupted"
        final, last = self.status.get("evaluation"), next(reversed(self.iterations.values()), {})
        latest = (progress.eval_return, progress.eval_success) if progress else (None, None)
        return Summary(
            status=status,
            reason=self.status.get("reason"),
            iteration=progress.iteration if progress else 0,
            iterations=self.settings["config"]["iterations"],
            env_steps=progress.env_steps if progress else 0,
            train_seconds=round(progress.train_seconds, 3) if progress else 0.0,
            eval_return=final["mean_return"] if final else latest[0],
            eval_interval=final["return_interval"] if final else None,
            eval_success=final["success_rate"] if final else latest[1],
            eval_info=final.get("info", {}) if final else {},
            held_out_loss=(last.get("metrics") or {}).get("held_out_loss"),
            weights_digest=progress.checkpoint.weights_digest if progress else None,
            run_dir=str(self.storage.root),
        )
