"""Storing and reading a worker's batches. A small one is held in memory: see `storage/held.py`."""

from collections.abc import Sequence
from functools import partial

from rllib_lite.data.arrow import (
    BatchSource,
    Compression,
    batch_bytes,
    is_compressed,
    join_compressed,
    read_batch,
)
from rllib_lite.data.batch import Batch
from rllib_lite.data.fields import Fields
from rllib_lite.storage import Storage
from rllib_lite.storage.held import MOST_HELD_BYTES, hold_or_write
from rllib_lite.storage.records import File


def store_batch(storage: Storage, name: str, batch: Batch, compression: Compression) -> File:
    """Make `batch` the file `name`. The journal makes it durable before it names it."""
    if batch.steps.bytes() > MOST_HELD_BYTES:  # Straight to the file, with no copy in memory.
        return storage.write(name, partial(batch.write, compression=compression), flush=False)
    fields = Fields(batch.rows, batch.steps, batch.offsets, batch.text)
    return hold_or_write(storage, name, batch_bytes(fields, compression))


def load_batch(storage: Storage, files: Sequence[File]) -> Batch:
    """The rows of all `files`, whether they are held or stored, as one batch."""
    return Batch.concat([Batch(*read_batch(_source_of(storage, file))) for file in files])


def merge_batches(
    storage: Storage, name: str, parts: Sequence[File], compression: Compression
) -> File:
    """Make the rows of all `parts` the file `name`."""
    sources = list(storage.each(partial(_source_of, storage), parts))
    if is_compressed(sources[0]):
        return storage.write(name, partial(join_compressed, sources), flush=False)
    batch = Batch.concat([Batch(*read_batch(source)) for source in sources])
    return store_batch(storage, name, batch, compression)


def _source_of(storage: Storage, file: File) -> BatchSource:
    return storage.fetch(file) if file.content is None else file.content
