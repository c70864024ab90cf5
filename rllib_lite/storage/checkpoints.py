"""Writing and reading a checkpoint's tensors, as safetensors files.

One file holds the policy and its spec, which is all that acting needs. A second holds the
algorithm's state, such as optimisers and critics. docs/formats.md describes both.
"""

import hashlib
import io
import json
from collections.abc import Sequence
from typing import NamedTuple

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rllib_lite.errors import DamagedFileError
from rllib_lite.migrations import CHECKPOINT_VERSION
from rllib_lite.storage.base import Storage
from rllib_lite.storage.held import contents_of, hold_or_write
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import (
    METADATA,
    PolicySpec,
    read_policy_spec,
    spec_in,
)


class State(NamedTuple):
    """The tensors of a checkpoint, and the spec from which its policy is built."""

    tensors: dict[str, Tensor]
    """The policy's tensors under `policy.`, and the algorithm's under its attributes' names."""
    spec: PolicySpec

    @property
    def weights(self) -> dict[str, Tensor]:
        """The policy's tensors, without their prefix."""
        return section(self.tensors, "policy")


def section(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    """The tensors of one part of a learner's state, without the prefix."""
    prefix = f"{part}."
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def write_state(
    storage: Storage, names: tuple[str, str], state: State, iteration: int
) -> tuple[File, ...]:
    """Write the policy to the first of `names`, and any state of the algorithm to the second.

    Returns the files in that order. Small ones are only held in memory, and none is flushed: the
    journal does that before it names them. `iteration` goes into their metadata.
    """
    weights: dict[str, Tensor] = {}
    learner: dict[str, Tensor] = {}
    for name, tensor in state.tensors.items():
        if name.startswith("policy."):
            weights[name] = tensor.cpu().contiguous()
        else:
            learner[name] = tensor.cpu().contiguous()

    weights_name, learner_name = names
    header = {"version": CHECKPOINT_VERSION, "iteration": iteration}
    files = {weights_name: (weights, {"format": "checkpoint", **header, "policy": state.spec})}
    if learner:
        files[learner_name] = (learner, {"format": "learner", **header})

    def write(name: str) -> File:
        tensors, description = files[name]
        # Under one key: safetensors orders several at random, and equal states must be equal files.
        metadata = {METADATA: json.dumps(description)}
        return hold_or_write(storage, name, _serialized(tensors, metadata))

    return tuple(storage.each(write, files))


def _serialized(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    try:  # The same bytes in a quarter of the time, but NumPy has no bfloat16.
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return safetensors.numpy.save(arrays, metadata)
    except TypeError:  # Copies, since views that share storage are refused.
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        return safetensors.torch.save(copies, metadata)


def read_state(storage: Storage, files: Sequence[File]) -> State:
    """Read all tensors of a checkpoint. The first of `files` holds the weights."""
    content = contents_of(storage, files[0])
    spec = spec_in(io.BytesIO(content), storage.root / files[0].path)
    tensors = safetensors.torch.load(content)
    for file in files[1:]:
        tensors |= safetensors.torch.load(contents_of(storage, file))
    return State(tensors, spec)


def read_weights(storage: Storage, file: File) -> State:
    """Read only the policy's tensors, whatever else the file holds."""
    if file.content is not None:
        return read_state(storage, [file])
    path = storage.fetch(file)
    try:
        spec = read_policy_spec(path)
        with safetensors.safe_open(path, "pt") as stored:
            names = [name for name in stored.offset_keys() if name.startswith("policy.")]
            return State({name: stored.get_tensor(name) for name in names}, spec)
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing") from None


def weights_digest(weights: dict[str, Tensor]) -> str:
    """SHA-256 of the names and bytes of a policy's tensors, normalisers included."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(_raw_bytes(weights[name]))
    return digest.hexdigest()


def _raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data
