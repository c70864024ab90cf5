"""A `Batch` as one uncompressed Arrow IPC file. docs/formats.md describes the format."""

import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `flatten` would import it on first use, in the midst of training.
import torch

from rllib_lite.data.fields import End, Fields, Key, leaves, nest, offsets_of
from rllib_lite.errors import InputError

BATCH_VERSION = 1
_METADATA = b"rllib_lite"
_END_NAMES = pa.array([end.name.lower() for end in End])


def write_batch(batch: Fields, path: str | os.PathLike[str]) -> None:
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

    metadata = json.dumps({"format": "batch", "version": BATCH_VERSION, "columns": columns})
    record = pa.record_batch(arrays, metadata={_METADATA: metadata})
    with pa.OSFile(os.fspath(path), "wb") as file, pa.ipc.new_file(file, record.schema) as writer:
        writer.write_batch(record)


def read_batch(path: str | os.PathLike[str]) -> Fields:
    try:
        with Path(path).open("rb") as file:
            # Copy-on-write, because an in-place torch op on a read-only map is a segfault.
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        table = pa.ipc.open_file(pa.py_buffer(memory)).read_all()
        metadata = json.loads((table.schema.metadata or {})[_METADATA])
    except (OSError, ValueError, KeyError) as error:
        cause = "it has no rllib_lite metadata" if isinstance(error, KeyError) else error
        raise InputError(f"cannot read {path} as a batch: {cause}") from None
    if metadata["version"] > BATCH_VERSION:
        raise InputError(
            f"{path} has batch format version {metadata['version']}, and this rllib-lite reads "
            f"up to {BATCH_VERSION}; upgrade rllib-lite"
        )

    whole = np.frombuffer(memory, np.uint8)
    rows, steps, text = {}, {}, {}
    lengths = np.zeros(len(table), np.int64)
    for name, column in metadata["columns"].items():
        chunks, key = table[column.get("bytes", name)], tuple(column["path"])
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if column["level"] == "text":
            text[key[0]] = array.to_numpy(zero_copy_only=False)
        elif column["level"] == "step":
            lengths = np.diff(array.offsets.to_numpy())
            steps[key] = _to_tensor(array.flatten(), column, whole)
        else:
            rows[key] = _to_tensor(array.indices if key == ("end",) else array, column, whole)
    offsets = offsets_of(torch.from_numpy(lengths))
    return Fields(nest(rows, len(table)), nest(steps, int(offsets[-1])), offsets, text)


def _describe(values: torch.Tensor) -> dict[str, Any]:
    return {"shape": values.shape[1:], "dtype": str(values.dtype).removeprefix("torch.")}


def _to_arrow(values: torch.Tensor) -> pa.Array:
    """[n, ...] as n entries, with a fixed-size list for each further axis."""
    if values.dtype == torch.bfloat16:  # Arrow has no such type, and float32 holds it exactly.
        values = values.float()
    array = pa.array(values.detach().cpu().contiguous().numpy().reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _to_tensor(array: pa.Array, column: dict[str, Any], file: np.ndarray) -> torch.Tensor:
    count = len(array)
    for _ in column["shape"]:
        array = array.flatten()  # Unlike `.values`, this respects a slice.
    values = array.to_numpy(zero_copy_only=False)
    # Arrow hands out read-only views, so take the same bytes from the writable map.
    start = values.ctypes.data - file.ctypes.data
    if values.size and 0 <= start < len(file):
        values = file[start : start + values.nbytes].view(values.dtype)
    else:
        values = values.copy()
    tensor = torch.from_numpy(values).reshape(count, *column["shape"])
    return (
        tensor.view(torch.bool) if "bytes" in column else tensor.to(getattr(torch, column["dtype"]))
    )
