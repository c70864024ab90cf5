"""The run directory: its files, its journal, its lock, and recovering it after a fault.

All access goes through a `Storage`, on a disk (`local`) or in a bucket (`s3`). `history` reads the
journal, `store` is the owner that writes it, and `records` holds the types that it contains.
"""

import contextlib

from rllib_lite.errors import InputError
from rllib_lite.storage.base import Storage
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.local import LocalStorage, digest_of
from rllib_lite.storage.places import Location, place
from rllib_lite.storage.records import File
from rllib_lite.storage.s3.storage import S3Storage


def storage_at(location: Location) -> Storage:
    """The storage for a folder or an s3:// address. Only this function chooses the kind."""
    root = place(location)
    if isinstance(root, Address):
        return S3Storage(root)
    return LocalStorage(root.absolute())


def file_at(location: Location) -> tuple[Storage, File]:
    """The storage of a file's folder, and a record made from the file's bytes.

    This is for a file that no journal names. An object in a bucket is downloaded for its digest.
    """
    file_place = place(location)
    storage = storage_at(file_place.parent)
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(file_place, Address):
                path = stack.enter_context(storage.draft(file_place.name))
                meta = file_place.store.head(file_place.key)
                size = meta.size if meta else 0
                file_place.store.download(file_place.key, path, size)
            else:
                path = file_place
            file = File(path=file_place.name, digest=digest_of(path), size=path.stat().st_size)
            return storage, file
    except OSError as error:
        raise InputError(f"cannot read {file_place}: {error.strerror}") from None


def file_in(storage: Storage, name: str) -> File:
    """The record of the file `name` in `storage`, made from its bytes and not from the journal."""
    _, file = file_at(storage.root / name)
    return file.model_copy(update={"path": name})
