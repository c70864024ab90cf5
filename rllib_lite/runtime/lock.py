"""One process owns a run directory at a time. The system drops the lock when its owner dies."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from rllib_lite.errors import BusyError

LOCK = ".lock"
# `is_locked` holds the lock for an instant, and must not turn an owner away.
_ATTEMPTS, _PAUSE_SECONDS = 10, 0.03


@contextlib.contextmanager
def hold_lock(root: Path) -> Iterator[None]:
    with (root / LOCK).open("a+b", buffering=0) as file:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_PAUSE_SECONDS)
        else:
            owner = (root / LOCK).read_text(errors="replace").strip() or "another process"
            raise BusyError(
                f"{root} is in use by {owner}. Wait for it, stop it, or use another folder"
            )
        with contextlib.suppress(OSError):  # The owner's name is a courtesy; the disk may be full.
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def is_locked(root: Path) -> bool:
    try:
        with (root / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
