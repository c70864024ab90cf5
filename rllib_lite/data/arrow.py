"""A `Batch` as one Arrow IPC file. docs/formats.md describes the format."""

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
_RECORD_BYTES = 2**22
"""A compressed file comes in pieces of about this size, so that reading needs no second copy."""
_ZSTD = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_METADATA = b"rllib_lite"
_END_NAMES = pa.array([end.name.lower() for end in End])


class _Map(NamedTuple):
    memory: mmap.mmap | bytes
    address: int


def write_batch(batch: Fields, path: str | os.PathLike[str], compression: Compression) -> None:
    arrays: dict[str, pa.Array] = {}
    columns: dict[str, dict[str, Any]] = {}

    def add(key: Key, array: pa.Array, **facts: Any) -> None:
        name = ".".join(key)
        while name in arrays:  # The key "a.b" beside the key "b" inside "a".
            name += "_"
        arrays[name], columns[name] = array, {"path": key, **facts}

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
        add(key, array, level="step", **_describe(values))
        if values.dtype == torch.bool:  # Arrow packs them into bits, which no tensor can view.
            name, raw = next(reversed(columns)), _to_arrow(values.view(torch.uint8))
            arrays[f"_{name}"] = pa.LargeListArray.from_arrays(offsets, raw)
            columns[name]["bytes"] = f"_{name}"

    if compression == "auto":
        is_large = any(math.prod(own.get("shape", ())) >= LARGE for own in columns.values())
        compression = "zstd" if is_large else "none"
    record = pa.record_batch(arrays, metadata=_metadata(columns, compression))
    if compression == "none":
        return _write(path, record.schema, [record], None)
    step_bytes = sum(values[:1].nbytes for values in leaves(batch.steps).values())
    pieces = batch.offsets[:-1].cpu().numpy() * step_bytes // _RECORD_BYTES
    ends = [0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(record)]
    _write(path, record.schema, (record[start:end] for start, end in pairwise(ends)), _ZSTD)


def _metadata(columns: dict[str, Any], compression: str) -> dict[bytes, str]:
    facts = {"format": "batch", "version": BATCH_VERSION, "compression": compression}
    return {_METADATA: json.dumps(facts | {"columns": columns})}


def _write(
    path: str | os.PathLike[str], schema: pa.Schema, records: Iterable[pa.RecordBatch], how: Any
) -> None:
    with (
        pa.OSFile(os.fspath(path), "wb") as file,
        pa.ipc.new_file(file, schema, options=how) as out,
    ):
        for record in records:
            out.write_batch(record)


def join_compressed(parts: Sequence[Path], path: Path) -> None:
    """The rows of all `parts`, a piece at a time. An `info` scalar that one lacks is NaN there."""
    opened = [_open(part) for part in parts]
    columns = {name: own for _, _, facts in opened for name, own in facts["columns"].items()}
    schema = pa.unify_schemas([reader.schema for _, reader, _ in opened])
    schema = schema.with_metadata(_metadata(columns, "zstd"))

    def filled(record: pa.RecordBatch) -> pa.RecordBatch:
        found, lacking = (
            dict(zip(record.schema.names, record.columns, strict=True)),
            np.full(len(record), np.nan),
        )
        return pa.record_batch([found.get(name, lacking) for name in schema.names], schema=schema)

    records = (record for _, reader, _ in opened for record in _records(reader))
    _write(path, schema, map(filled, records), _ZSTD)


def is_compressed(path: Path) -> bool:
    return _open(path)[2].get("compression") == "zstd"


def _open(path: str | os.PathLike[str]) -> tuple[mmap.mmap, Any, dict[str, Any]]:
    try:
        with Path(path).open("rb") as file:
            # Copy-on-write, because an in-place torch op on a read-only map is a segfault.
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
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
    return memory, reader, metadata


def _records(reader: Any) -> Iterator[pa.RecordBatch]:
    return map(reader.get_batch, range(reader.num_record_batches))


def read_batch(path: str | os.PathLike[str]) -> Fields:
    memory, reader, metadata = _open(path)
    whole, columns = _Map(memory, pa.py_buffer(memory).address), metadata["columns"]
    try:
        if metadata.get("compression") == "zstd":
            found, lengths = _unpacked(memory, reader, columns)
        else:
            found, lengths = _columns(reader.read_all(), columns, whole)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as a batch: {error}") from None
    return _fields(columns, found, lengths)


def read_joined(contents: Iterable[bytes], fields: Collection[Key]) -> Fields:
    """Some `fields` of many batches as one, in a tenth of the time that each alone would take."""
    tables, columns = [], dict[str, Any]()
    for content in contents:
        table = pa.ipc.open_file(pa.py_buffer(content), options=_ONE_THREAD).read_all()
        if not columns:
            every = json.loads(table.schema.metadata[_METADATA])["columns"]
            columns = {name: own for name, own in every.items() if tuple(own["path"]) in fields}
        tables.append(table.select([own.get("bytes", name) for name, own in columns.items()]))
    return _fields(columns, *_columns(pa.concat_tables(tables), columns, _Map(b"", 0)))


def _fields(columns: dict[str, Any], found: dict[str, Any], lengths: np.ndarray) -> Fields:
    rows, steps, text = (
        {tuple(own["path"]): found[name] for name, own in columns.items() if own["level"] == level}
        for level in ("row", "step", "text")
    )
    offsets = offsets_of(torch.from_numpy(lengths))
    texts = {key[0]: values for key, values in text.items()}
    return Fields(nest(rows, len(lengths)), nest(steps, int(offsets[-1])), offsets, texts)


def _columns(
    table: pa.Table, columns: dict[str, Any], file: _Map
) -> tuple[dict[str, Any], np.ndarray]:
    """By name, and the length of each row."""
    found, lengths = {}, None
    for name, column in columns.items():
        chunks = table[column.get("bytes", name)]
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if column["level"] == "text":
            found[name] = array.to_numpy(zero_copy_only=False)
        elif column["level"] == "step":
            lengths = np.diff(array.offsets.to_numpy()) if lengths is None else lengths
            found[name] = _to_tensor(_entries(array), column, file)
        else:
            found[name] = _to_tensor(
                array.indices if column["path"] == ["end"] else array, column, file
            )
    return found, np.zeros(len(table), np.int64) if lengths is None else lengths


def _unpacked(
    memory: mmap.mmap, reader: Any, columns: dict[str, Any]
) -> tuple[dict[str, Any], np.ndarray]:
    """The same of a compressed file, a piece at a time."""
    stepwise = [name for name, own in columns.items() if own["level"] == "step"]
    slim = min(stepwise or columns, key=lambda name: math.prod(columns[name].get("shape", ())))
    only = pa.ipc.IpcReadOptions(included_fields=[reader.schema.get_field_index(slim)])
    lists = pa.ipc.open_file(pa.py_buffer(memory), options=only).read_all()[slim]
    sizes = {"row": len(lists), "step": len(pa.compute.list_flatten(lists)) if stepwise else 0}
    found: dict[str, Any] = {
        name: np.empty(sizes["row"], object)
        if own["level"] == "text"
        else torch.empty(sizes[own["level"]], *own["shape"], dtype=getattr(torch, own["dtype"]))
        for name, own in columns.items()
    }
    filled, lengths = dict.fromkeys(columns, 0), [np.zeros(0, np.int64)]
    for record in _records(reader):
        piece, own = _columns(pa.table(record), columns, _Map(b"", 0))
        lengths.append(own)
        for name, values in piece.items():
            found[name][filled[name] : filled[name] + len(values)] = values
            filled[name] += len(values)
    return found, np.concatenate(lengths)


def _describe(values: torch.Tensor) -> dict[str, Any]:
    return {"shape": values.shape[1:], "dtype": str(values.dtype).removeprefix("torch.")}


def _to_arrow(values: torch.Tensor) -> pa.Array:
    """[n, ...] as n entries, with a fixed-size list for each further axis."""
    if values.dtype == torch.bfloat16:  # Arrow has no such type, and float32 holds it exactly.
        values = values.float()
    flat = np.ascontiguousarray(values.numpy(force=True)).reshape(-1)
    if flat.dtype == bool:
        array = pa.array(flat)
    else:  # The same, without asking what the numbers are.
        kind = pa.from_numpy_dtype(flat.dtype)
        array = pa.Array.from_buffers(kind, len(flat), [None, pa.py_buffer(flat)], 0)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _entries(lists: pa.Array) -> pa.Array:
    """What `flatten` gives, without its call into Arrow's compute engine if nothing is sliced."""
    entries, size = lists.values, getattr(lists.type, "list_size", None)
    if size is not None:
        return entries if len(entries) == size * len(lists) else lists.flatten()
    ends = lists.offsets.to_numpy()
    return entries if ends[-1] - ends[0] == len(entries) else lists.flatten()


def _to_tensor(array: pa.Array, column: dict[str, Any], file: _Map) -> torch.Tensor:
    shape = len(array), *column["shape"]
    for _ in column["shape"]:
        array = _entries(array)
    values = array.to_numpy(zero_copy_only=False)
    # Arrow hands out read-only views, so take the same bytes from the writable map.
    start = values.__array_interface__["data"][0] - file.address
    if values.size and 0 <= start < len(file.memory):
        values = np.frombuffer(file.memory, values.dtype, values.size, start)
    else:
        values = values.copy()
    tensor = torch.from_numpy((values.view(bool) if "bytes" in column else values).reshape(shape))
    return tensor.bfloat16() if column["dtype"] == "bfloat16" else tensor
