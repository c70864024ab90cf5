"""What `--from` names: a run's last weights, or a checkpoint's folder or weights file."""

import contextlib
import hashlib

from rllib_lite.errors import Error
from rllib_lite.storage import Storage, file_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import WEIGHTS
from rllib_lite.storage.places import Place, followed, place
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import PolicySpec, read_policy_spec, redacted_weights


def weights_at(origin: Place) -> tuple[Storage, File]:
    if origin.is_file():
        return file_at(origin)
    if (origin / WEIGHTS).is_file():
        return file_at(origin / WEIGHTS)
    history = History.of(origin)
    return history.storage, history.checkpoint().weights


def starting_spec(history: History, origin: Place | None) -> PolicySpec | None:
    """That of the weights from which the run in `history`, which has not begun, is to start."""
    if origin:
        storage, file = weights_at(origin)
        return read_policy_spec(storage.fetch(file))
    if history.inputs.start and not history.status.get("start_refused"):
        return read_policy_spec(history.storage.fetch(history.inputs.start))
    return None


def starting_weights(origin: Place) -> bytes:
    """The weights file of `origin`, as a run that starts from it keeps it."""
    storage, file = weights_at(origin)
    return redacted_weights(storage.read(file), storage.root / file.path)


def has_start_of(history: History, origin: Place) -> bool | None:
    """Whether the run began with the weights that `origin` has now. None if it has none."""
    with contextlib.suppress(Error):
        start = history.inputs.start
        if not start:
            return False
        if start.digest == weights_at(origin)[1].digest:
            return True
        return start.digest == hashlib.sha256(starting_weights(origin)).hexdigest()
    return None


def is_origin(history: History, origin: Place) -> bool:
    """Whether the run started from `origin`, which may have been moved or copied since."""
    if not (stored := history.inputs.origin):
        return False
    was, now = place(stored), followed(origin).resolve()
    has_moved = was.name == now.name and not was.exists()
    return was == now or has_moved or bool(has_start_of(history, now))
