"""Small files that are held in memory, and written later by the run's owner or not at all.

A worker does not write a small batch or checkpoint. It returns a `File` that carries the bytes, and
the next stage reads them from there. The journal writes such a file before it names it, which for
quick iterations is about once a second, in a thread.
"""

import hashlib
from collections.abc import Iterable

from rllib_lite.storage.base import Storage
from rllib_lite.storage.records import File

MOST_HELD_BYTES = 4 * 2**20
"""A larger file is written by the worker that makes it, and only its name and digest travel."""


def hold_or_write(storage: Storage, name: str, content: bytes) -> File:
    """Make the file `name`: in memory if it is small, and otherwise in `storage`, unflushed."""
    if len(content) > MOST_HELD_BYTES:
        return storage.write(name, content, flush=False)
    digest = hashlib.sha256(content).hexdigest()
    return File(path=name, digest=digest, size=len(content), content=content)


def contents_of(storage: Storage, file: File) -> bytes:
    """The bytes of `file`, whether it is held or stored."""
    return storage.read(file) if file.content is None else file.content


def copy_as(storage: Storage, file: File, name: str) -> File:
    """Give `file` the second name `name`. The copy of a held file is held too."""
    if file.content is None:
        return storage.copy(file, name)
    return file.model_copy(update={"path": name})


def make_durable(storage: Storage, files: Iterable[File]) -> None:
    """Write those of `files` that are held, and wait until all would survive a power cut."""
    distinct_files = list(dict.fromkeys(files))

    def write(file: File) -> None:
        if file.content is not None:
            storage.write(file.path, file.content, flush=False)

    list(storage.each(write, distinct_files))
    storage.make_durable(distinct_files)
