"""Finding the runs in the runs folder, also those in folders, sweeps and retraining jobs."""

import contextlib
from collections.abc import Iterator

from rllib_lite.errors import InputError
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import read_entries
from rllib_lite.storage.layout import CANDIDATES, CHAMPION, HISTORY, JOURNAL
from rllib_lite.storage.places import Place, followed, modified, runs_folder

_DEEPEST = 8
"""How many folders deep a run is looked for. Links can make a folder endlessly deep."""


def stored_runs() -> list[Place]:
    """The runs in the runs folder, the last to be written first."""
    return sorted(_runs_below(runs_folder(), _DEEPEST), key=_written_at, reverse=True)


def latest_run() -> Place:
    """The run that trained last. If a job has promoted it, that is the job's champion."""
    latest = None
    latest_trained_at = 0.0
    for run in stored_runs():
        if _written_at(run) + 1 < latest_trained_at:  # A bucket gives whole seconds.
            break
        trained_at = _trained_at(run)
        is_promoted_copy = latest and trained_at == latest_trained_at and run.name == CHAMPION
        if trained_at > latest_trained_at or is_promoted_copy:
            latest = run
            latest_trained_at = trained_at
    if latest is None:
        raise InputError(f"no run in {runs_folder()} has a checkpoint; train one first")
    return latest


def _runs_below(folder: Place, depth: int) -> Iterator[Place]:
    for child in folder.glob("*"):
        with contextlib.suppress(PermissionError):  # Such as a volume's lost+found.
            yield from _runs_at(child, depth)


def _runs_at(folder: Place, depth: int) -> Iterator[Place]:
    if (folder / JOURNAL).is_file():
        yield folder
    elif (folder / HISTORY).is_file():  # A retraining job.
        if (followed(folder / CHAMPION) / JOURNAL).is_file():
            yield folder / CHAMPION
        yield from _runs_below(folder / CANDIDATES, 1)
    elif depth > 1:
        yield from _runs_below(folder, depth - 1)


def _written_at(run: Place) -> float:
    return modified(followed(run) / JOURNAL)


def _trained_at(run: Place) -> float:
    """When the run made its last checkpoint, or 0. Copying or reopening a run also writes to it."""
    iterations = read_entries(storage_at(followed(run)), "iteration")
    return max((entry["time"] for entry in iterations), default=0.0)
