"""This machine's copies of a bucket's objects, named by their digests.

`storage.py` prepares uploads here and keeps what it has written or downloaded. Any copy may be
deleted at any time, and each is checked against its digest before it is used.
"""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from rllib_lite.base.machine_cache import CACHE_VARIABLE, cache_root
from rllib_lite.errors import InputError
from rllib_lite.storage.local import digest_of, explaining_writes
from rllib_lite.storage.records import File

SIZE_VARIABLE = "RLLIB_LITE_CACHE_GIB"
"""The environment variable that limits the cache's size, in GiB. The default is 4."""
IN_USE_SECONDS = 30
"""A file stays at least so long after it was handed out, so that it can be opened."""
_DRAFT_SECONDS = 86_400
"""A draft is spared for a day, since another process may still be writing it."""
_BLOCK_BYTES = 4096
"""The least that a file counts for, since even a small one takes a block of the disk."""
_CACHED_FILE = re.compile(r"[0-9a-f]{64}(\.\w+)?|[0-9a-f]{16}\.tmp")


class _CachedFile(NamedTuple):
    """A file in the cache. These sort with the least recently used first."""

    used_at: float
    size: int
    name: str


def cache_folder(name: str) -> Path:
    """The folder `name` in this machine's cache, which is made if it is missing."""
    folder = cache_root() / name
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}; set {CACHE_VARIABLE}") from None
    return folder


class Cache:
    """A folder of files with a size limit, from which the least recently used are deleted."""

    def __init__(self) -> None:
        try:
            self._limit = float(os.environ.get(SIZE_VARIABLE) or 4) * 2**30
        except ValueError:
            raise InputError(f"{SIZE_VARIABLE} is no number; give one such as 4") from None
        self._unmeasured_bytes = self._limit
        """Bytes added since the folder was last measured. The first `keep` always measures it."""

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Give a temporary path to write to. It is removed afterwards, unless `keep` took it."""
        path = cache_folder("files") / f"{secrets.token_hex(8)}.tmp"
        with explaining_writes(path.parent):
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)

    def find(self, file: File) -> Path | None:
        """The path of an intact copy of `file`, or None if the cache has none."""
        with contextlib.suppress(FileNotFoundError):
            path = self._path(file)
            os.utime(path)  # Marks it as recently used.
            if digest_of(path) == file.digest:
                return path
        return None

    def keep(self, draft: Path, file: File) -> Path:
        """Move `draft`, which holds the contents of `file`, into the cache. Returns its path."""
        path = draft.replace(self._path(file))
        os.utime(path)
        self._unmeasured_bytes += max(file.size, _BLOCK_BYTES)
        if self._unmeasured_bytes > self._limit / 16:  # Listing the folder each time is expensive.
            self._unmeasured_bytes = 0
            self._trim(path.parent)
        return path

    def _path(self, file: File) -> Path:
        return cache_folder("files") / f"{file.digest}{PurePosixPath(file.path).suffix}"

    def _trim(self, folder: Path) -> None:
        """Delete the least recently used of our files. The user may keep others there."""
        now = time.time()
        cached_files = []
        for entry in os.scandir(folder):
            if not (_CACHED_FILE.fullmatch(entry.name) and entry.is_file()):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                size = max(status.st_size, _BLOCK_BYTES)
                cached_files.append(_CachedFile(status.st_mtime, size, entry.name))

        total_bytes = sum(file.size for file in cached_files)
        for file in sorted(cached_files):
            spared_seconds = _DRAFT_SECONDS if file.name.endswith(".tmp") else IN_USE_SECONDS
            if total_bytes > self._limit and now - file.used_at >= spared_seconds:
                (folder / file.name).unlink(missing_ok=True)
                total_bytes -= file.size
