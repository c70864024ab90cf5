"""Writing a learner's state as safetensors files, without a second copy of a large one in memory.

Sharded learners each write their own rows to a shard. The first then writes the manifest: a file
under the usual name, which lists the shards and holds the few tensors that are not sharded.
"""

import json
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rllib_lite.base.peers import ALONE, Peers
from rllib_lite.base.sharding import is_sharded, local_part
from rllib_lite.migrations import CHECKPOINT_VERSION
from rllib_lite.storage.base import Storage
from rllib_lite.storage.checkpoints.state import POLICY, State, raw_bytes
from rllib_lite.storage.held import hold_or_write
from rllib_lite.storage.layout import shard_name
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import LARGE_BYTES, METADATA, header_bytes

_DIGEST_AND_SIZE = struct.Struct("32s q")
"""How a learner tells the others of the shard that it has written."""
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class StateWriter:
    """Writes the `state` that a learner has after `iteration`.

    Sharded learners must all make the same calls, and all get the same files back. Small files are
    only held in memory, and the journal writes them before it names them.
    """

    def __init__(self, storage: Storage, state: State, iteration: int, peers: Peers = ALONE):
        self._storage = storage
        self._spec = state.spec
        self._header = {"version": CHECKPOINT_VERSION, "iteration": iteration}
        self._peers = peers
        self._weights: dict[str, Tensor] = {}
        self._learner: dict[str, Tensor] = {}
        for name, tensor in state.tensors.items():
            part = self._weights if name.startswith(f"{POLICY}.") else self._learner
            part[name] = tensor

    def write_weights(self, name: str) -> File:
        """Write the policy's tensors and its spec."""
        description = {"format": "checkpoint", **self._header, "policy": self._spec}
        return self._write(name, self._weights, description)

    def write_learner(self, name: str) -> tuple[File, ...]:
        """Write the algorithm's state. An algorithm that has none gets no file."""
        if not self._learner:
            return ()
        return (self._write(name, self._learner, {"format": "learner", **self._header}),)

    def _write(self, name: str, tensors: dict[str, Tensor], description: dict[str, Any]) -> File:
        if self._peers.mesh is not None:
            return self._write_sharded(name, tensors, description)
        if _size_of(tensors) > LARGE_BYTES:
            return self._storage.write(name, partial(_stream, tensors, description))
        return hold_or_write(self._storage, name, _serialized(tensors, description))

    def _write_sharded(
        self, name: str, tensors: dict[str, Tensor], description: dict[str, Any]
    ) -> File:
        sharded = {key: tensor for key, tensor in tensors.items() if is_sharded(tensor)}
        whole = {key: tensor for key, tensor in tensors.items() if key not in sharded}
        shards = self._write_shards(name, sharded)
        description = description | {
            "shards": [{"digest": shard.digest, "size": shard.size} for shard in shards],
            "sharded": {key: list(sharded[key].shape) for key in sorted(sharded)},
        }
        manifest = None
        if self._peers.rank == 0:
            manifest = self._storage.write(name, partial(_stream, whole, description))
        digest, size = self._gather_digests(manifest)[0]
        return File(path=name, digest=digest, size=size, shards=shards)

    def _write_shards(self, name: str, sharded: dict[str, Tensor]) -> tuple[File, ...]:
        """Write this learner's rows, and return the shards of all learners once they are there."""
        own_parts = {key: local_part(tensor) for key, tensor in sharded.items()}
        write = partial(_stream, own_parts, {"format": "shard", **self._header})
        own_shard = self._storage.write(shard_name(name, self._peers.rank), write)
        return tuple(
            File(path=shard_name(name, rank), digest=digest, size=size)
            for rank, (digest, size) in enumerate(self._gather_digests(own_shard))
        )

    def _gather_digests(self, file: File | None) -> list[tuple[str, int]]:
        """The digest and the size of each learner's `file`."""
        message = bytes(_DIGEST_AND_SIZE.size)
        if file:
            message = _DIGEST_AND_SIZE.pack(bytes.fromhex(file.digest), file.size)
        told = [_DIGEST_AND_SIZE.unpack(message) for message in self._peers.gather(message)]
        return [(digest.hex(), size) for digest, size in told]


def _size_of(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _metadata(description: dict[str, Any]) -> dict[str, str]:
    # Under one key: safetensors orders several at random, and equal states must be equal files.
    return {METADATA: json.dumps(description)}


def _serialized(tensors: dict[str, Tensor], description: dict[str, Any]) -> bytes:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:  # The same bytes in a quarter of the time, but NumPy has no bfloat16.
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return safetensors.numpy.save(arrays, _metadata(description))
    except TypeError:  # Copies, since views that share storage are refused.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        return safetensors.torch.save(copies, _metadata(description))


def _stream(tensors: dict[str, Tensor], description: dict[str, Any], path: Path) -> None:
    """Write a safetensors file, one tensor after another.

    The library's own `save_file` wants all tensors in the host's memory at once.
    """
    # The widest types come first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": _metadata(description)}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    with path.open("wb") as file:
        file.write(header_bytes(header))
        for name in names:
            file.write(raw_bytes(tensors[name]))
