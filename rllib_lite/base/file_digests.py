"""SHA-256 of the user's files, remembered on this machine so that each is read only once."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rllib_lite.base.machine_cache import recall, remember

_WORTH_REMEMBERING_BYTES = 2**20
"""Less than this is quick to hash again, and gets no entry in the machine's cache."""
_BYTES_AN_OPEN_COSTS = 2**14
"""Added for each file read, so that a folder of many tiny files is worth remembering too."""


class FileDigests:
    """Computes the digests of files, and reuses an earlier digest where a file is unchanged.

    `earlier` is the `remembered` of an earlier instance.
    """

    def __init__(self, earlier: dict[str, list[str]]) -> None:
        self._earlier = earlier
        self.remembered: dict[str, list[str]] = {}
        """For each path, [stamp, digest]. The stamp holds the file's size, times and inode."""
        self.bytes_read = 0

    def of(self, path: Path) -> str:
        """The digest of the file at `path`. It is read only if it may have changed."""
        stat = path.stat()
        stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
        name = str(path.absolute())
        earlier_stamp, digest = self._earlier.get(name, ("", ""))
        if stamp == earlier_stamp:
            self.remembered[name] = [stamp, digest]
            return digest
        is_settled = _is_settled(stat)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.bytes_read += stat.st_size + _BYTES_AN_OPEN_COSTS
        if is_settled:
            self.remembered[name] = [stamp, digest]
        return digest


@contextlib.contextmanager
def file_digests(data_set: str) -> Iterator[FileDigests]:
    """Load the cached digests of `data_set`, a file or folder, and save them again on exit."""
    key = str(Path(data_set).absolute())
    digests = FileDigests(recall("digests", key) or {})
    yield digests
    if digests.bytes_read >= _WORTH_REMEMBERING_BYTES:
        remember("digests", key, digests.remembered)


def _is_settled(stat: os.stat_result) -> bool:
    """Whether the file is old enough that another write would change its timestamps.

    Timestamps advance in ticks, so a second write within one tick would go unnoticed. A file
    system that stores whole seconds may have ticks of 2 s.
    """
    has_whole_seconds = stat.st_ctime_ns % 10**9 == 0
    tick_seconds = 2 if has_whole_seconds else 0.02
    return time.time() - stat.st_ctime > tick_seconds
