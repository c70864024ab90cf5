"""The run directory: its files, its journal, its lock, and recovering it after a fault."""

import contextlib

from rllib_lite.errors import InputError
from rllib_lite.storage.base import Storage
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.local import LocalStorage, digest_of
from rllib_lite.storage.places import Location, place
from rllib_lite.storage.records import File
from rllib_lite.storage.s3.storage import S3Storage


def storage_at(location: Location) -> Storage:
    """The one place that chooses a kind of storage."""
    root = place(location)
    return S3Storage(root) if isinstance(root, Address) else LocalStorage(root.absolute())


def file_at(location: Location) -> tuple[Storage, File]:
    """A file that no journal names."""
    where = place(location)
    storage = storage_at(where.parent)
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(where, Address):
                path = stack.enter_context(storage.draft(where.name))
                size = found.size if (found := where.store.head(where.key)) else 0
                where.store.download(where.key, path, size)
            else:
                path = where
            return storage, File(path=where.name, digest=digest_of(path), size=path.stat().st_size)
    except OSError as error:
        raise InputError(f"cannot read {where}: {error.strerror}") from None


def file_in(storage: Storage, name: str) -> File:
    """The record of the file `name` in `storage`, made from its bytes and not from the journal."""
    _, file = file_at(storage.root / name)
    return file.model_copy(update={"path": name})
