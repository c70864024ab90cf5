"""The file lock that gives a run directory on a disk one owner at a time.

The system drops the lock when its owner dies. The lock file holds the owner's name, for the message
that turns another process away. In a bucket, `s3/lease.py` does this job.
"""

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
"""How long to wait for the lock. `is_locked` holds it briefly, and must not turn an owner away."""


def file_lock(path: Path, timeout: float = -1) -> filelock.BaseFileLock:
    """An `flock` on `path`, which waits `timeout` seconds, or by default for ever.

    Every release takes this kind of lock. There is no fall-back to a marker file, which would
    outlive its owner.
    """
    return filelock.FileLock(path, timeout, fallback_to_soft=False, preserve_lock_file=True)


@contextlib.contextmanager
def hold_lock(root: Path) -> Iterator[None]:
    """Own the folder `root`, making it if need be. Raises `BusyError` if it has an owner."""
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
            (root / LOCK).write_text(process_name() + "\n")
        yield


def is_our_lock(content: bytes) -> bool:
    """Whether a file called .lock holds what we write there: an owner's name, or a lease."""
    return bool(
        re.fullmatch(rb'(process \d+ on .*\n|\{\}|\{"version": \d+, "token": .*)?', content)
    )


def process_name() -> str:
    """This process's name as an owner, for lock files and leases."""
    return f"process {os.getpid()} on {socket.gethostname()}"


def is_locked(root: Path) -> bool:
    """Whether a process owns the folder `root`.

    The test takes a shared lock, which filelock lacks, so that two tests do not see each other.
    """
    try:
        with (root / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # It is not there, or the mount has no locks, and so no owner either.
        pass
    return False
