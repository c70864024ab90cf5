"""Reading a checkpoint's tensors, whether one learner or several sharded ones wrote them.

Small files are read at once. A large or sharded checkpoint is read a tensor at a time, and a
sharded learner opens only the shards that have its rows, however many learners wrote them.
"""

import io
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rllib_lite.base.peers import ALONE, Peers
from rllib_lite.base.sharding import as_sharded, own_rows, rows_of_shard
from rllib_lite.errors import DamagedFileError
from rllib_lite.storage.base import Storage
from rllib_lite.storage.checkpoints.state import State, StoredTensors
from rllib_lite.storage.held import contents_of
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import LARGE_BYTES, METADATA, read_policy_spec, spec_in


def read_state(storage: Storage, files: Sequence[File], peers: Peers = ALONE) -> State:
    """All tensors of a checkpoint. The first of `files` holds the weights.

    A sharded learner gives its `peers`. A tensor that was stored in shards then comes sharded too.
    """
    if any(file.shards or file.size > LARGE_BYTES for file in files):
        return _opened_state(storage, files, peers)
    content = contents_of(storage, files[0])
    spec = spec_in(io.BytesIO(content), storage.root / files[0].path)
    tensors = safetensors.torch.load(content)
    for file in files[1:]:
        tensors |= safetensors.torch.load(contents_of(storage, file))
    return State(tensors, spec)


def read_weights(storage: Storage, file: File, peers: Peers = ALONE) -> State:
    """Like `read_state`, for a weights file alone. Only the policy's tensors are to be used."""
    return read_state(storage, [file], peers)


def _opened_state(storage: Storage, files: Sequence[File], peers: Peers) -> State:
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in files:
        if file.content is None:
            readers |= _StoredFile(storage, file, peers).readers()
        else:
            for name, tensor in safetensors.torch.load(file.content).items():
                readers[name] = tensor.clone
    weights = files[0]
    if weights.content is None:
        spec = read_policy_spec(storage.local_path(weights))
    else:
        spec = spec_in(io.BytesIO(weights.content), storage.root / weights.path)
    return State(StoredTensors(readers), spec)


class _StoredFile:
    """One file of a checkpoint with its shards. Each is checked when it is first needed.

    It then stays open, so reading can go on after the run or a bucket's cache has deleted it.
    """

    def __init__(self, storage: Storage, file: File, peers: Peers) -> None:
        self._storage = storage
        self._file = file
        self._mesh = peers.mesh
        self._opened: dict[File, Any] = {}

    def readers(self) -> dict[str, Callable[[], Tensor]]:
        """By its name, a function that reads each tensor."""
        opened = self._open(self._file)
        readers = {name: partial(opened.get_tensor, name) for name in opened.offset_keys()}
        description = json.loads(opened.metadata()[METADATA])
        for name, shape in description.get("sharded", {}).items():
            readers[name] = partial(self._read_sharded, name, shape)
        return dict(readers)

    def _read_sharded(self, name: str, shape: list[int]) -> Tensor:
        if self._mesh is None:
            return self._read_rows(name, shape[0], range(shape[0]))
        own_part = self._read_rows(name, shape[0], own_rows(shape[0], self._mesh))
        return as_sharded(own_part, shape, self._mesh)

    def _read_rows(self, name: str, rows: int, wanted: range) -> Tensor:
        """The `wanted` rows of the tensor `name`, which has so many `rows` in all its shards."""
        shards = self._file.shards
        parts = []
        for rank, shard in enumerate(shards):
            held = rows_of_shard(rows, rank, len(shards))
            start = max(wanted.start, held.start)
            stop = min(wanted.stop, held.stop)
            if start < stop:
                part = self._open(shard).get_tensor(name)
                parts.append(part[start - held.start : stop - held.start])
        if not parts:  # The last shard has the tensor's type and other axes, and the fewest rows.
            return self._open(shards[-1]).get_tensor(name)[:0]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _open(self, file: File) -> Any:
        if file not in self._opened:
            path = self._storage.fetch(file)
            try:
                # A memory map would keep every page that has been read in this process.
                self._opened[file] = safetensors.safe_open(path, "pt", backend="pread")
            except FileNotFoundError:
                raise DamagedFileError(f"{path} is missing") from None
        return self._opened[file]
