"""Telling our folders from the user's by what they hold, before anything is written there.

A run replaces and deletes files in its directory, so it must not begin among the user's files.
"""

import itertools

from rllib_lite.errors import InputError
from rllib_lite.storage import layout
from rllib_lite.storage.base import Storage
from rllib_lite.storage.lock import LOCK, is_our_lock

_FIRST_LINES = (b'{"kind": "run", "time": ', b'{"kind": "owner", "token": ', layout.JOURNAL_PART)
"""How the first line of a journal of ours can begin."""


def has_our_journal(storage: Storage) -> bool:
    """Whether the folder has a journal that a run has begun to write."""
    first_line = next(storage.lines(layout.JOURNAL), b"").rstrip(b"\0\n")
    if not first_line:
        return False
    # A crash may have torn the line anywhere.
    return any(
        first_line.startswith(start) or start.startswith(first_line) for start in _FIRST_LINES
    )


def foreign_file(storage: Storage) -> str | None:
    """A file that is not ours, in a folder whose journal names no run yet. None if it has none."""
    for name in storage.files():
        if name == layout.JOURNAL:
            is_ours = has_our_journal(storage) or not any(storage.lines(name))
        else:
            is_ours = layout.is_early_file(name)
        if not is_ours:
            return name
    return None


def check_lock_file(storage: Storage, name: str = LOCK) -> None:
    """Refuse a folder in which our lock file would replace a file of the user's."""
    content = b"".join(itertools.islice(storage.lines(name), 2))
    if not is_our_lock(content):
        raise InputError(f"{storage.root / name} is not a file of ours; give another folder")
