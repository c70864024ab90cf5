"""One process owns a run directory at a time. The system drops the lock when its owner dies."""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock

from rllib_lite.errors import BusyError, InputError

LOCK = ".lock"
_PATIENCE_SECONDS = 0.3
"""`is_locked` holds the lock for an instant, and must not turn an owner away."""


def file_lock(path: Path, timeout: float = -1) -> filelock.BaseFileLock:
    """An `flock`, which is what every release takes. A marker file would outlive its owner."""
    return filelock.FileLock(path, timeout, fallback_to_soft=False, preserve_lock_file=True)


@contextlib.contextmanager
def hold_lock(root: Path) -> Iterator[None]:
    """Own the folder `root`, making it if need be."""
    with contextlib.ExitStack() as stack:
        try:
            root.mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(root / LOCK, _PATIENCE_SECONDS))
        except filelock.Timeout:
            owner = (root / LOCK).read_text(errors="replace").strip() or "another process"
            raise BusyError(
                f"{root} is in use by {owner}. Wait for it, stop it, or use another folder"
            ) from None
        except OSError as error:
            raise InputError(f"cannot use {root}: {error.strerror}; give another folder") from None
        with contextlib.suppress(OSError):  # The owner's name is a courtesy; the disk may be full.
            (root / LOCK).write_text(own_name() + "\n")
        yield


def is_our_lock(content: bytes) -> bool:
    """Whether a file called .lock holds what we write there: an owner's name, or a lease."""
    return bool(
        re.fullmatch(rb'(process \d+ on .*\n|\{\}|\{"version": \d+, "token": .*)?', content)
    )


def own_name() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def is_locked(root: Path) -> bool:
    """Asks for a shared lock, which filelock has not, so that two who ask do not see each other."""
    try:
        with (root / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It is not there, or the mount has no locks, and so no owner either.
        pass
    return False
