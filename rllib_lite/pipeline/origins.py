"""What `--from` names: a run's last weights, or a checkpoint's state file."""

import contextlib

from rllib_lite.errors import Error
from rllib_lite.storage import Storage, file_at
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place, followed, place
from rllib_lite.storage.records import File


def weights_at(origin: Place) -> tuple[Storage, File]:
    if origin.is_file():
        return file_at(origin)
    history = History.of(origin)
    return history.storage, history.checkpoint().state


def has_start_of(history: History, origin: Place) -> bool | None:
    """Whether the run began with the weights that `origin` has now. None if it has none."""
    with contextlib.suppress(Error):
        start = history.inputs.start
        return bool(start and start.digest == weights_at(origin)[1].digest)
    return None


def is_origin(history: History, origin: Place) -> bool:
    """Whether the run started from `origin`, which may have been moved or copied since."""
    if not (stored := history.inputs.origin):
        return False
    was, now = place(stored), followed(origin).resolve()
    has_moved = was.name == now.name and not was.exists()
    return was == now or has_moved or bool(has_start_of(history, now))
