"""Reading a run directory's journal. Takes no lock, so it is safe while the run goes on."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from rllib_lite.config import Config
from rllib_lite.config.loading import stored_config
from rllib_lite.errors import InputError
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.records import (
    Checkpoint,
    Evaluation,
    File,
    Metrics,
    Progress,
    RunData,
    Summary,
)

RUN_VERSION = 1
Entry = dict[str, Any]
_ITERATION = re.compile(rb'"iteration": (\d+)')


def read_entries(storage: Storage, *kinds: str, since: int = 0) -> Iterator[Entry]:
    """The journal's entries of the given kinds, less those of iterations before `since`.

    A line that a crash tore is passed over.
    """
    # Each line starts with its kind and soon names its iteration, so few need be parsed.
    starts = tuple(f'{{"kind": "{kind}"'.encode() for kind in kinds)
    for line in storage.lines(JOURNAL):
        if not (line.startswith(starts) and line.endswith(b"\n")):
            continue
        if since and (named := _ITERATION.search(line)) and int(named[1]) < since:
            continue
        if entry := _parsed(line):
            yield entry


def _parsed(line: bytes) -> Entry | None:
    # Pydantic's parser is the faster, but refuses a path that is not valid Unicode.
    for parse in (from_json, json.loads):
        try:
            return parse(line)
        except ValueError:
            continue
    return None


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
        for entry in read_entries(storage, "run", "status", "iteration", "rewind"):
            if entry["kind"] == "run":
                self._check_version(entry["version"])
                self.settings, self.status = entry, {"status": "running"}
            elif entry["kind"] == "status":
                self.status = entry
            else:
                while self.iterations and next(reversed(self.iterations)) >= entry["iteration"]:
                    self.iterations.popitem()
                if entry["kind"] == "iteration":
                    self.iterations[entry["iteration"]] = entry

    @classmethod
    def of(cls, run_dir: str | os.PathLike[str]) -> History:
        root = Path(run_dir).absolute()
        if root.is_symlink():  # Once, since a champion may be switched between two reads.
            root = root.resolve()
        if not (history := cls(storage_at(root))).settings:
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
        return stored_config(self.settings["config"])

    @property
    def start(self) -> File | None:
        """The weights that the run was started from with `--from`."""
        return File(**start) if (start := self.settings.get("start")) else None

    @property
    def data(self) -> RunData:
        return RunData(**self.settings.get("data", {}))

    def progress(self, iteration: int | None = None) -> Progress | None:
        """Where the run stood after `iteration`, by default its last."""
        if iteration is None:
            iteration = next(reversed(self.iterations), -1)
        entry = self.iterations.get(iteration)
        return Progress(**entry["progress"]) if entry else None

    @property
    def final_evaluation(self) -> Evaluation | None:
        """The evaluation that ended the run, if it has ended."""
        return Evaluation(**final) if (final := self.status.get("evaluation")) else None

    def metrics(self) -> list[Metrics]:
        return [entry["metrics"] for number, entry in self.iterations.items() if number]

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
        final = self.status.get("evaluation")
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
            weights_digest=progress.checkpoint.weights_digest if progress else None,
            run_dir=str(self.storage.root),
        )
