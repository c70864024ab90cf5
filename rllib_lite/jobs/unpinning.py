"""Releasing a pinned checkpoint, so that it is deleted like any other old one."""

import contextlib
from typing import TypedDict

from rllib_lite.errors import InputError
from rllib_lite.storage.history import History
from rllib_lite.storage.journal import Journal
from rllib_lite.storage.layout import checkpoint_folder
from rllib_lite.storage.places import Location
from rllib_lite.storage.retention.pins import Choice
from rllib_lite.storage.retention.pruning import latest_checkpoints, remove_run_files


class Unpinned(TypedDict):
    """The result of `unpin`, which is also the command's JSON output."""

    iteration: int
    deleted: bool
    """False if it is one of the latest `storage.keep_checkpoints`, which stay for now."""
    run_dir: str


def unpin(run_dir: Location, choice: Choice) -> Unpinned:
    """Release every pin on a checkpoint, and delete it unless it is one of the latest."""
    history = History.of(run_dir)
    storage = history.storage
    if history.settings.get("champion"):
        raise InputError(f"{storage.root} is a champion, which never changes")
    with storage.hold(), contextlib.closing(Journal(storage)) as journal:
        history = History(storage)  # Read again, now that no other process can change the run.
        iteration = history.checkpoint(choice).iteration
        pinned = [pin["iteration"] for pin in history.pins()]
        if iteration not in pinned:
            listed = ", ".join(str(number) for number in pinned) or "none"
            raise InputError(
                f"the checkpoint of iteration {iteration} is not pinned. "
                f"Pinned in {storage.root}: {listed}"
            )
        last = history.checkpoint()
        if iteration in last.pool:
            raise InputError(
                f"the weights of iteration {iteration} are in the pool of opponents, without which "
                "the run could neither go on nor be evaluated; unpin another checkpoint"
            )
        journal.append("unpin", iteration=iteration)
        latest = latest_checkpoints(storage, last.iteration, history.config.storage, last.rebuild)
        is_old = iteration not in latest
        if is_old:
            remove_run_files(storage, checkpoint_folder(iteration))
            storage.remove_if_empty(checkpoint_folder(iteration))
    return Unpinned(iteration=iteration, deleted=is_old, run_dir=str(storage.root))
