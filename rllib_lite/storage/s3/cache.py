"""A machine's copies of objects, by their digests. Any of it may be deleted at any time."""

import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from rllib_lite.base.machine_cache import CACHE_VARIABLE, cache_root
from rllib_lite.errors import InputError
from rllib_lite.storage.local import digest_of, explaining_writes
from rllib_lite.storage.records import File

SIZE_VARIABLE = "RLLIB_LITE_CACHE_GIB"
IN_USE_SECONDS = 30
"""A file stays at least so long after it was handed out, so that it can be opened."""
_DRAFT_SECONDS = 86_400
_CACHED_FILE = re.compile(r"[0-9a-f]{64}(\.\w+)?|[0-9a-f]{16}\.tmp")


def cache_folder(name: str) -> Path:
    folder = cache_root() / name
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error.strerror}; set {CACHE_VARIABLE}") from None
    return folder


class Cache:
    def __init__(self) -> None:
        try:
            self._limit = float(os.environ.get(SIZE_VARIABLE) or 4) * 2**30
        except ValueError:
            raise InputError(f"{SIZE_VARIABLE} is no number; give one such as 4") from None
        self._unseen = self._limit
        """Bytes added since the folder was last measured."""

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        path = cache_folder("files") / f"{secrets.token_hex(8)}.tmp"
        with explaining_writes(path.parent):
            try:
                yield path
            finally:
                path.unlink(missing_ok=True)

    def find(self, file: File) -> Path | None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(path := self._path(file))
            if digest_of(path) == file.digest:
                return path
        return None

    def keep(self, draft: Path, file: File) -> Path:
        os.utime(path := draft.replace(self._path(file)))
        self._unseen += max(file.size, 4096)
        if self._unseen > self._limit / 16:
            self._unseen = 0
            self._trim(path.parent)
        return path

    def _path(self, file: File) -> Path:
        return cache_folder("files") / f"{file.digest}{PurePosixPath(file.path).suffix}"

    def _trim(self, folder: Path) -> None:
        """Delete the least recently used of our files. The user may keep others there."""
        found, now = [], time.time()
        for entry in os.scandir(folder):
            if not (_CACHED_FILE.fullmatch(entry.name) and entry.is_file()):
                continue
            with contextlib.suppress(FileNotFoundError):
                found.append((entry.stat().st_mtime, max(entry.stat().st_size, 4096), entry.name))
        total = sum(size for _, size, _ in found)
        for used, size, name in sorted(found):
            spared = _DRAFT_SECONDS if name.endswith(".tmp") else IN_USE_SECONDS
            if total > self._limit and now - used >= spared:
                (folder / name).unlink(missing_ok=True)
                total -= size
