"""Writing a `Batch` as one Arrow IPC file, and reading it back. docs/formats.md has the format.

The table has a row for each trajectory segment, and a step field is a column of lists. The
schema's metadata describes each column, so that it becomes the same tensor again. A file that is
not compressed is read as a memory map, without a copy.
"""

import json
import math
import mmap
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `flatten` would import it on first use, in the midst of training.
import torch

from rllib_lite.data.fields import LARGE, End, Fields, Key, leaves, nest, offsets_of
from rllib_lite.errors import InputError

BATCH_VERSION = 2
Compression = Literal["auto", "zstd", "none"]
BatchSource = str | os.PathLike[str] | bytes
"""The path of a batch's file, or its contents."""
_RECORD_BYTES = 2**22
"""A compressed file comes in pieces of about this size, so that reading needs no second copy."""
_ZSTD = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_METADATA = b"rllib_lite"
_END_NAMES = pa.array([end.name.lower() for end in End])

_Column = dict[str, Any]
"""What the metadata says of a column: its field's `path`, and its `level`: row, step or text.

A tensor also has a `shape` and a `dtype`. A step field of booleans names its copy as `bytes`.
"""


class _MemoryMap(NamedTuple):
    """The writable map of a file, and the address of its first byte."""

    memory: mmap.mmap | bytes
    address: int


_NO_MAP = _MemoryMap(b"", 0)
"""No value lies in this map, so all are copied."""


class _OpenFile(NamedTuple):
    memory: mmap.mmap
    reader: Any
    metadata: dict[str, Any]


class _Contents(NamedTuple):
    """A table's columns as tensors or arrays of text, by name, and the steps in each row."""

    values: dict[str, Any]
    lengths: np.ndarray


def write_batch(batch: Fields, path: str | os.PathLike[str], compression: Compression) -> None:
    """Write `batch` to `path`. auto compresses a batch that has a field as large as an image."""
    with pa.OSFile(os.fspath(path), "wb") as file:
        _write_batch(batch, file, compression)


def batch_bytes(batch: Fields, compression: Compression) -> bytes:
    """The contents of the file that `write_batch` would write."""
    stream = pa.BufferOutputStream()
    _write_batch(batch, stream, compression)
    return stream.getvalue().to_pybytes()


def _write_batch(batch: Fields, file: pa.NativeFile, compression: Compression) -> None:
    arrays, columns = _arrow_columns(batch)
    if compression == "auto":
        is_large = any(_values_per_entry(column) >= LARGE for column in columns.values())
        compression = "zstd" if is_large else "none"
    record = pa.record_batch(arrays, metadata=_metadata(columns, compression))
    if compression == "none":
        _write(file, record.schema, [record], None)
        return

    step_bytes = sum(values[:1].nbytes for values in leaves(batch.steps).values())
    piece_of_row = batch.offsets[:-1].cpu().numpy() * step_bytes // _RECORD_BYTES
    later_starts = np.flatnonzero(np.diff(piece_of_row)) + 1
    boundaries = [0, *later_starts.tolist(), len(record)]
    pieces = (record[start:stop] for start, stop in pairwise(boundaries))
    _write(file, record.schema, pieces, _ZSTD)


def _arrow_columns(batch: Fields) -> tuple[dict[str, pa.Array], dict[str, _Column]]:
    """An Arrow array for each field of `batch` and its description, both by the column's name."""
    arrays: dict[str, pa.Array] = {}
    columns: dict[str, _Column] = {}

    def add(key: Key, array: pa.Array, **description: Any) -> str:
        name = ".".join(key)
        while name in arrays:  # The key "a.b" beside the key "b" inside "a".
            name += "_"
        arrays[name] = array
        columns[name] = {"path": key, **description}
        return name

    for key, values in leaves(batch.rows).items():
        array = _to_arrow(values)
        if key == ("end",):
            array = pa.DictionaryArray.from_arrays(array, _END_NAMES)
        add(key, array, level="row", **_describe(values))
    for name, strings in batch.text.items():
        add((name,), pa.array(strings, pa.large_string()), level="text")
    offsets = pa.array(batch.offsets.cpu().numpy())
    for key, values in leaves(batch.steps).items():
        array = pa.LargeListArray.from_arrays(offsets, _to_arrow(values))
        name = add(key, array, level="step", **_describe(values))
        if values.dtype == torch.bool:
            # Arrow packs booleans into bits, which no tensor can view, so a copy holds bytes.
            as_bytes = _to_arrow(values.view(torch.uint8))
            arrays[f"_{name}"] = pa.LargeListArray.from_arrays(offsets, as_bytes)
            columns[name]["bytes"] = f"_{name}"
    return arrays, columns


def _values_per_entry(column: _Column) -> int:
    """How many values a column holds for one row or one step."""
    return math.prod(column.get("shape", ()))


def _metadata(columns: dict[str, _Column], compression: str) -> dict[bytes, str]:
    metadata = {
        "format": "batch",
        "version": BATCH_VERSION,
        "compression": compression,
        "columns": columns,
    }
    return {_METADATA: json.dumps(metadata)}


def _write(
    file: pa.NativeFile, schema: pa.Schema, records: Iterable[pa.RecordBatch], options: Any
) -> None:
    with pa.ipc.new_file(file, schema, options=options) as writer:
        for record in records:
            writer.write_batch(record)


def join_compressed(parts: Sequence[BatchSource], path: Path) -> None:
    """Write the rows of all `parts` to one compressed file at `path`, a piece at a time.

    An `info` scalar that a part lacks is NaN in that part's rows.
    """
    files = [_open(part) for part in parts]
    columns: dict[str, _Column] = {}
    for file in files:
        columns |= file.metadata["columns"]
    schema = pa.unify_schemas([file.reader.schema for file in files])
    schema = schema.with_metadata(_metadata(columns, "zstd"))
    records = (
        _with_all_columns(record, schema) for file in files for record in _records(file.reader)
    )
    with pa.OSFile(os.fspath(path), "wb") as joined:
        _write(joined, schema, records, _ZSTD)


def _with_all_columns(record: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`record` with the columns of `schema`, and NaN in those that it lacks."""
    present = dict(zip(record.schema.names, record.columns, strict=True))
    all_nan = np.full(len(record), np.nan)
    return pa.record_batch([present.get(name, all_nan) for name in schema.names], schema=schema)


def is_compressed(source: BatchSource) -> bool:
    """Whether the batch was written with zstd."""
    return _open(source).metadata.get("compression") == "zstd"


def _mapped(source: BatchSource) -> mmap.mmap:
    """A writable map of a batch's file, since an in-place torch op on any other is a segfault."""
    if isinstance(source, bytes):
        # Aligned like the map of a file, because some of torch's routines round by alignment.
        memory = mmap.mmap(-1, len(source), mmap.MAP_PRIVATE)
        memory.write(source)
        return memory
    with Path(source).open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _name_of(source: BatchSource) -> object:
    return "the bytes" if isinstance(source, bytes) else source


def _open(source: BatchSource) -> _OpenFile:
    """Map a file, and refuse one that is no batch or has a newer format."""
    path = _name_of(source)
    try:
        memory = _mapped(source)
        reader = pa.ipc.open_file(pa.py_buffer(memory), memory_pool=pa.system_memory_pool())
        metadata = json.loads((reader.schema.metadata or {})[_METADATA])
    except (OSError, ValueError, KeyError) as error:
        cause = "it has no rllib_lite metadata" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {path} as a batch: {cause}") from None
    if metadata["version"] > BATCH_VERSION:
        raise InputError(
            f"{path} has batch format version {metadata['version']}, and this rllib-lite reads "
            f"up to {BATCH_VERSION}; upgrade rllib-lite"
        )
    return _OpenFile(memory, reader, metadata)


def _records(reader: Any) -> Iterator[pa.RecordBatch]:
    for index in range(reader.num_record_batches):
        yield reader.get_batch(index)


def read_batch(source: BatchSource) -> Fields:
    """Read a batch. Unless its file is compressed, the tensors are views of a map of that."""
    file = _open(source)
    memory_map = _MemoryMap(file.memory, pa.py_buffer(file.memory).address)
    columns = file.metadata["columns"]
    try:
        if file.metadata.get("compression") == "zstd":
            contents = _decompressed_contents(file, columns)
        else:
            contents = _table_contents(file.reader.read_all(), columns, memory_map)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {_name_of(source)} as a batch: {error}") from None
    return _as_fields(columns, contents)


def read_joined(contents: Iterable[bytes], fields: Collection[Key]) -> Fields:
    """Read many batches as one, in a tenth of the time that reading each alone would take.

    Args:
        contents: The bytes of each batch's file.
        fields: The paths of the fields to read. The others are left out.
    """
    tables = []
    columns: dict[str, _Column] = {}
    for content in contents:
        table = pa.ipc.open_file(pa.py_buffer(content), options=_ONE_THREAD).read_all()
        if not columns:
            all_columns = json.loads(table.schema.metadata[_METADATA])["columns"]
            for name, column in all_columns.items():
                if tuple(column["path"]) in fields:
                    columns[name] = column
        stored_names = [column.get("bytes", name) for name, column in columns.items()]
        tables.append(table.select(stored_names))
    return _as_fields(columns, _table_contents(pa.concat_tables(tables), columns, _NO_MAP))


def _as_fields(columns: dict[str, _Column], contents: _Contents) -> Fields:
    """Sort the columns' values into row fields, step fields and text."""
    rows = {}
    steps = {}
    text = {}
    for name, column in columns.items():
        key = tuple(column["path"])
        if column["level"] == "row":
            rows[key] = contents.values[name]
        elif column["level"] == "step":
            steps[key] = contents.values[name]
        else:
            text[key[0]] = contents.values[name]
    offsets = offsets_of(torch.from_numpy(contents.lengths))
    return Fields(nest(rows, len(contents.lengths)), nest(steps, int(offsets[-1])), offsets, text)


def _table_contents(
    table: pa.Table, columns: dict[str, _Column], memory_map: _MemoryMap
) -> _Contents:
    """Convert the `columns` of `table`. Values that lie in `memory_map` are not copied."""
    values = {}
    lengths = None
    for name, column in columns.items():
        chunks = table[column.get("bytes", name)]
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if column["level"] == "text":
            values[name] = array.to_numpy(zero_copy_only=False)
        elif column["level"] == "step":
            if lengths is None:
                lengths = np.diff(array.offsets.to_numpy())
            values[name] = _to_tensor(_entries(array), column, memory_map)
        elif column["path"] == ["end"]:
            values[name] = _to_tensor(array.indices, column, memory_map)
        else:
            values[name] = _to_tensor(array, column, memory_map)
    if lengths is None:
        lengths = np.zeros(len(table), np.int64)
    return _Contents(values, lengths)


def _decompressed_contents(file: _OpenFile, columns: dict[str, _Column]) -> _Contents:
    """Read a compressed file a piece at a time, into tensors that are allocated once."""
    count_by_level = _count_rows_and_steps(file, columns)
    values: dict[str, Any] = {}
    for name, column in columns.items():
        if column["level"] == "text":
            values[name] = np.empty(count_by_level["row"], object)
        else:
            count = count_by_level[column["level"]]
            values[name] = torch.empty(
                count, *column["shape"], dtype=getattr(torch, column["dtype"])
            )

    filled = dict.fromkeys(columns, 0)
    lengths = [np.zeros(0, np.int64)]
    for record in _records(file.reader):
        piece = _table_contents(pa.table(record), columns, _NO_MAP)
        lengths.append(piece.lengths)
        for name, piece_values in piece.values.items():
            stop = filled[name] + len(piece_values)
            values[name][filled[name] : stop] = piece_values
            filled[name] = stop
    return _Contents(values, np.concatenate(lengths))


def _count_rows_and_steps(file: _OpenFile, columns: dict[str, _Column]) -> dict[str, int]:
    """The file's numbers of rows and steps, by level. Only its narrowest column is unpacked."""
    step_columns = [name for name, column in columns.items() if column["level"] == "step"]
    narrowest = min(step_columns or columns, key=lambda name: _values_per_entry(columns[name]))
    options = pa.ipc.IpcReadOptions(included_fields=[file.reader.schema.get_field_index(narrowest)])
    array = pa.ipc.open_file(pa.py_buffer(file.memory), options=options).read_all()[narrowest]
    steps = len(pa.compute.list_flatten(array)) if step_columns else 0
    return {"row": len(array), "step": steps}


def _describe(values: torch.Tensor) -> dict[str, Any]:
    return {"shape": values.shape[1:], "dtype": str(values.dtype).removeprefix("torch.")}


def _to_arrow(values: torch.Tensor) -> pa.Array:
    """[n, ...] as n entries, with a fixed-size list for each further axis."""
    if values.dtype == torch.bfloat16:  # Arrow has no such type, and float32 holds it exactly.
        values = values.float()
    flat = np.ascontiguousarray(values.numpy(force=True)).reshape(-1)
    if flat.dtype == bool:
        array = pa.array(flat)
    else:  # Gives what `pa.array` would, without inspecting the numbers.
        arrow_type = pa.from_numpy_dtype(flat.dtype)
        array = pa.Array.from_buffers(arrow_type, len(flat), [None, pa.py_buffer(flat)], 0)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _entries(lists: pa.Array) -> pa.Array:
    """The entries of all `lists`, one after another.

    `flatten` gives these too, but calls into Arrow's compute engine, which only a slice needs.
    """
    entries = lists.values
    fixed_size = getattr(lists.type, "list_size", None)
    if fixed_size is not None:
        count = fixed_size * len(lists)
    else:
        offsets = lists.offsets.to_numpy()
        count = offsets[-1] - offsets[0]
    return entries if len(entries) == count else lists.flatten()


def _to_tensor(array: pa.Array, column: _Column, memory_map: _MemoryMap) -> torch.Tensor:
    """The inverse of `_to_arrow`, as a tensor that can be written to."""
    shape = (len(array), *column["shape"])
    for _ in column["shape"]:
        array = _entries(array)
    values = array.to_numpy(zero_copy_only=False)
    # Arrow hands out read-only views, so take the same bytes from the writable map.
    address = values.__array_interface__["data"][0]
    start = address - memory_map.address
    if values.size and 0 <= start < len(memory_map.memory):
        values = np.frombuffer(memory_map.memory, values.dtype, values.size, start)
    else:
        values = values.copy()
    if "bytes" in column:
        values = values.view(bool)
    tensor = torch.from_numpy(values.reshape(shape))
    return tensor.bfloat16() if column["dtype"] == "bfloat16" else tensor
