"""Telling whether a program is computing or waiting, from what Linux says of its threads."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import psutil

_BUSY_STATES = (b"R", b"D")
"""Running or ready to run, and waiting for the disk."""


def computing_groups(groups: Collection[int]) -> set[int]:
    """Return the ids in `groups` of the process groups that have a busy thread right now."""
    computing: set[int] = set()
    for pid in psutil.pids() if groups else ():
        with contextlib.suppress(OSError):  # The process has ended meanwhile.
            group = os.getpgid(pid)
            if group in groups and group not in computing and _is_computing(pid):
                computing.add(group)
    return computing


def _is_computing(pid: int) -> bool:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
        if state in _BUSY_STATES:
            return True
    return False
