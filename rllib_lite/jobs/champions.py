"""The folder of a retraining job: its candidates, its champions and their history.

Each round of the job, a "tick", trains one candidate, which becomes the champion if it beats the
present one. history.json is the truth. The link `champion` follows it, and the next edit repairs
the link if a crash fell between the two writes. docs/formats.md describes the layout.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from rllib_lite.arguments.credentials import hide_credentials
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.jobs.comparison import Comparison
from rllib_lite.storage import layout, storage_at
from rllib_lite.storage.history import History, read_entries
from rllib_lite.storage.layout import CANDIDATES, CHAMPION, CHAMPIONS, HISTORY
from rllib_lite.storage.ownership import check_lock_file, has_our_journal
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.storage.records import File, Record
from rllib_lite.storage.retention.pruning import remove_run
from rllib_lite.storage.state_files import copy_weights, copy_with_shards, renamed

HISTORY_VERSION = 3
_HISTORY_LOCK = ".history.lock"


class Tick(Record):
    """A candidate that has been begun and not yet judged."""

    number: int
    config: dict[str, Any]
    start: int | None
    """The champion whose weights it began from."""
    inputs: str
    """A digest of its config, code and data."""
    attempts: int = 0
    failed: bool = False
    """Whether the last attempt raised, which the history then records. A killed one did not."""
    flow_run_id: str | None = None


class Event(Record):
    """One entry in a job's history: how a tick ended, or a rollback."""

    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    event: Literal["promoted", "rejected", "failed", "rolled back", "skipped"]
    tick: int
    champion: int | None
    """The tick whose candidate was champion afterwards."""
    run: str | None = None
    """The candidate's run directory, relative to the job's folder."""
    inputs: str | None = None
    """A digest of the candidate's config, code and data."""
    data: dict[str, str] = Field({})
    """The digest of each of the candidate's data sets, by the setting that names it."""
    verdict: Comparison | None = None
    reason: str | None = None


class Ledger(BaseModel):
    """The contents of history.json."""

    version: int = HISTORY_VERSION
    history: list[Event] = []
    pending: Tick | None = None
    edits: int = 0
    """Counts the writes, so that no two versions are alike and a store can tell them apart."""

    @property
    def champion(self) -> int | None:
        """The tick whose candidate is the champion now, if there is a champion."""
        return self.history[-1].champion if self.history else None

    @property
    def next_tick(self) -> int:
        """One more than the highest tick that has begun."""
        numbers = [0] + [entry.tick for entry in self.history]
        if self.pending:
            numbers.append(self.pending.number)
        return max(numbers) + 1

    @property
    def last_judged(self) -> Event | None:
        """The latest entry in which a candidate was promoted or rejected."""
        for entry in reversed(self.history):
            if entry.verdict:
                return entry
        return None


class Job:
    """Reads and changes the folder of a retraining job, on a disk or in a bucket."""

    def __init__(self, root: Location) -> None:
        self.storage = storage_at(root)
        self.root = self.storage.root

    @classmethod
    def of(cls, folder: Location) -> Job:
        """Open an existing job, from the path of its folder or of its `champion`."""
        folder = place(folder)
        root = folder
        if folder.name == CHAMPION and (folder.parent / HISTORY).is_file():
            root = folder.parent
        if not (root / HISTORY).is_file():
            raise InputError(
                f"{folder} has no {HISTORY}; give the folder of a retraining job, such as "
                "runs/nightly"
            )
        return cls(root)

    @contextlib.contextmanager
    def ticking(self) -> Iterator[None]:
        """Lock the job for one tick. The system drops the lock of a tick that is killed."""
        names = {name for name in self.storage.names() if name[0] != "."}
        if names and HISTORY not in names:
            raise InputError(
                f"{self.root} holds other files and no {HISTORY}; give the retraining job a new "
                "name or an empty folder"
            )
        self.read()  # Refuses a history.json of the user's, before any lock file is made.
        check_lock_file(self.storage)
        check_lock_file(self.storage, _HISTORY_LOCK)
        with self.storage.hold():
            with self.editing():  # An empty edit creates history.json and repairs the link.
                pass
            yield

    def read(self) -> Ledger:
        """Read history.json. A job that has none yet has an empty ledger."""
        path = self.root / HISTORY
        try:
            stored = json.loads(path.read_bytes())
            version = stored["version"]
            if not {"history", "pending"} <= stored.keys():
                raise ValueError
            if version <= HISTORY_VERSION:
                return Ledger(**stored)
        except FileNotFoundError:
            return Ledger()
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f"{path} is not the history of a retraining job; give the job a new or empty "
                f"folder. If it is one, and damaged, restore it: every champion is in {CHAMPIONS}/"
            ) from None
        raise InputError(
            f"{path} has format version {version}, and this rllib-lite reads up to "
            f"{HISTORY_VERSION}; upgrade rllib-lite"
        )

    @contextlib.contextmanager
    def editing(self) -> Iterator[Ledger]:
        """Yield the ledger to be changed, then write it and point the link at its champion.

        Edits have their own lock, so that a rollback need not wait for a tick's training.
        """
        self.read()  # Refuses a history.json of the user's, before the lock file is made.
        check_lock_file(self.storage, _HISTORY_LOCK)
        with self.storage.exclusively(_HISTORY_LOCK) as storage:
            ledger = self.read()
            self._check_champion_link()
            yield ledger
            ledger.version = HISTORY_VERSION
            ledger.edits += 1
            storage.write(HISTORY, ledger.model_dump_json(indent=1).encode())
            if ledger.champion:
                storage.point(CHAMPION, f"{CHAMPIONS}/{ledger.champion:06}")

    def _check_champion_link(self) -> None:
        """Refuse to go on if setting the link `champion` would replace something of the user's."""
        link = self.root / CHAMPION
        if not isinstance(link, Path):
            return
        if link.is_symlink():
            is_ours = link.readlink().parent.name == CHAMPIONS
        elif link.is_dir():  # A copy of the job may have followed the link.
            folder = storage_at(link)
            settings = next(read_entries(folder, "run"), {})
            is_champion = bool(settings.get("champion"))
            is_ours = is_champion and all(layout.is_run_file(name) for name in folder.files())
        else:
            is_ours = not link.exists()
        if not is_ours:
            raise InputError(
                f"{link} is where the job keeps the link to its champion, and holds something "
                "else. Nothing was changed. Move it away, or give the job another folder"
            )

    def free_tick(self, ledger: Ledger) -> int:
        """The next tick's number. It skips one whose folders the user has taken."""
        number = ledger.next_tick
        while self.candidate(number).exists() or self.champion(number).exists():
            number += 1
        return number

    def candidate(self, tick: int) -> Place:
        """The run directory in which the candidate of `tick` trains."""
        return self.root / CANDIDATES / f"{tick:06}"

    def champion(self, tick: int) -> Place:
        """The folder to which the candidate of `tick` is copied if it is promoted."""
        return self.root / CHAMPIONS / f"{tick:06}"

    def describe(self, entry: Event) -> dict[str, Any]:
        """`entry` as JSON values, with the full paths of its run and of the champion."""
        return entry.model_dump() | {
            "run": str(self.root / entry.run) if entry.run else None,
            "champion_path": str(self.root / CHAMPION) if entry.champion else None,
        }

    def summary(self) -> dict[str, Any]:
        """The champion and the whole history as JSON values, for `show` and `rollback`."""
        ledger = self.read()
        return {
            "champion": ledger.champion,
            "champion_path": str(self.root / CHAMPION) if ledger.champion else None,
            "history": [self._redacted(entry).model_dump() for entry in ledger.history],
        }

    def _redacted(self, entry: Event) -> Event:
        """Mask credentials in the reason of a failed tick. An earlier release stored them."""
        if entry.event != "failed" or not entry.reason:
            return entry
        for run in read_entries(storage_at(self.candidate(entry.tick)), "run"):
            hide_credentials(run["config"])
        return entry.model_copy(update={"reason": redacted(entry.reason)})

    def copy_out(self, tick: int) -> None:
        """Make a candidate's result a run directory of its own, which outlasts the candidate's.

        It gets the last checkpoint, which is the one that was judged, and the other pinned ones.
        """
        history = History.of(self.candidate(tick))
        score = history.final_evaluation or history.estimate
        assert score
        folder = f"{CHAMPIONS}/{tick:06}"
        files = list(score.files)
        if history.data.evaluation:
            files.append(history.data.evaluation.file)
        if history.inputs.baseline and history.inputs.baseline.weights:
            files.append(history.inputs.baseline.weights)
        iterations = {pin["iteration"] for pin in history.pins()}
        iterations.add(history.checkpoint().iteration)

        for file in files:
            copy_with_shards(history.storage, file, self.storage, f"{folder}/{file.path}")
        config = (history.storage.root / layout.CONFIG).read_bytes()
        self.storage.write(f"{folder}/{layout.CONFIG}", config)

        # The champion's journal lists only the copied checkpoints, and no rollouts.
        entries = [history.settings | {"champion": True, "start": None, "named_files": None}]
        for number in sorted(iterations):
            entry = history.iterations[number]
            weights = self._copy_weights(history, number, folder)
            checkpoint = entry["progress"]["checkpoint"] | {"weights": weights.model_dump()}
            progress = entry["progress"] | {"batches": [], "checkpoint": checkpoint}
            entries.append(entry | {"progress": progress})
        entries.append(history.status)
        journal = "".join(f"{json.dumps(entry)}\n" for entry in entries)
        self.storage.write(f"{folder}/{layout.JOURNAL}", journal.encode())

    def _copy_weights(self, history: History, iteration: int, folder: str) -> File:
        """Copy a checkpoint's weights to `folder`. The returned path is relative to `folder`."""
        weights = history.checkpoint(iteration).weights
        copy = copy_weights(history.storage, weights, self.storage, f"{folder}/{weights.path}")
        return renamed(copy, weights.path)

    def prune(self, keep: int) -> None:
        """Delete the runs of all but the latest `keep` candidates. Champions stay."""
        present = set(self.storage.names(CANDIDATES))
        ticks = sorted({entry.tick for entry in self.read().history if entry.run})
        candidates = [tick for tick in ticks if f"{tick:06}" in present]
        for tick in candidates[:-keep]:
            if has_our_journal(storage_at(self.candidate(tick))):
                remove_run(self.storage, f"{CANDIDATES}/{tick:06}")

    def roll_back(self, to: int | None) -> None:
        """Restore the champion of tick `to`, or by default the one that the present one beat."""
        with self.editing() as ledger:
            predecessors = _predecessors(ledger)
            if to is None:
                wanted = predecessors.get(ledger.champion or 0)
                description = "earlier champion"
            else:
                wanted = to
                description = f"champion of tick {to}"
            if wanted is None or wanted not in predecessors:
                promoted = ", ".join(str(tick) for tick in predecessors) or "none yet"
                raise InputError(
                    f"{self.root} has no {description}. The ticks that promoted: {promoted}"
                )
            history = History.of(self.champion(wanted))
            for file in history.checkpoint().weights.parts:
                history.storage.fetch(file)  # Raises if it is damaged.
            if wanted != ledger.champion:
                reason = f"in place of tick {ledger.champion}"
                ledger.history.append(
                    Event(event="rolled back", tick=wanted, champion=wanted, reason=reason)
                )


def _predecessors(ledger: Ledger) -> dict[int, int | None]:
    """For each tick that was promoted, the champion that it replaced."""
    predecessors: dict[int, int | None] = {}
    champion = None
    for entry in ledger.history:
        if entry.event == "promoted":
            predecessors[entry.tick] = champion
        champion = entry.champion
    return predecessors
