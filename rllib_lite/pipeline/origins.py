"""What `--from` names: a run's last weights, or a checkpoint's state file."""

import contextlib
import hashlib
from pathlib import Path

from rllib_lite.errors import Error, InputError
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.records import File


def weights_at(origin: Path) -> tuple[Storage, File]:
    if not origin.is_file():
        history = History.of(origin)
        return history.storage, history.checkpoint().state
    try:
        with origin.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return storage_at(origin.parent), File(
                path=origin.name, digest=digest, size=file.tell()
            )
    except OSError as error:
        raise InputError(f"cannot read {origin}: {error.strerror}") from None


def has_start_of(history: History, origin: Path) -> bool | None:
    """Whether the run began with the weights that `origin` has now. None if it has none."""
    with contextlib.suppress(Error):
        start = history.inputs.start
        return bool(start and start.digest == weights_at(origin)[1].digest)
    return None


def is_origin(history: History, origin: Path) -> bool:
    """Whether the run started from `origin`, which may have been moved or copied since."""
    if not (stored := history.inputs.origin):
        return False
    was, now = Path(stored), origin.resolve()
    has_moved = was.name == now.name and not was.exists()
    return was == now or has_moved or bool(has_start_of(history, now))
