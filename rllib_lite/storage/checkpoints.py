"""A learner's state as one safetensors file. docs/formats.md describes the format."""

import hashlib
import io
import json
from typing import NamedTuple

import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rllib_lite.errors import DamagedFileError
from rllib_lite.storage.base import Storage
from rllib_lite.storage.records import File
from rllib_lite.storage.state_files import (
    CHECKPOINT_VERSION,
    METADATA,
    Blueprint,
    blueprint_in,
    read_blueprint,
)


class State(NamedTuple):
    tensors: dict[str, Tensor]
    """The policy's under `policy.`, and the algorithm's under the names of its attributes."""
    blueprint: Blueprint

    @property
    def weights(self) -> dict[str, Tensor]:
        return section(self.tensors, "policy")


def section(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    """The tensors of one part of a learner's state, without the prefix."""
    prefix = f"{part}."
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def write_state(storage: Storage, name: str, state: State, iteration: int) -> File:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.tensors.items()}
    facts = {"format": "checkpoint", "version": CHECKPOINT_VERSION, "iteration": iteration}
    # Under one key: safetensors orders several at random, and equal states must give equal files.
    metadata = {METADATA: json.dumps(facts | {"policy": state.blueprint})}
    return storage.write(name, _serialized(tensors, metadata), flush=False)


def _serialized(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    try:  # The same bytes in a quarter of the time, but NumPy has no bfloat16.
        return safetensors.numpy.save({name: t.numpy() for name, t in tensors.items()}, metadata)
    except TypeError:  # Copies, since views that share storage are refused.
        return safetensors.torch.save({name: t.clone() for name, t in tensors.items()}, metadata)


def read_state(storage: Storage, file: File) -> State:
    data = storage.read(file)
    blueprint = blueprint_in(io.BytesIO(data), storage.root / file.path)
    return State(safetensors.torch.load(data), blueprint)


def read_weights(storage: Storage, file: File) -> State:
    """Only the policy's tensors. The optimiser's, which are twice as many, are never held."""
    path = storage.fetch(file)
    try:
        blueprint = read_blueprint(path)
        with safetensors.safe_open(path, "pt") as stored:
            names = [name for name in stored.offset_keys() if name.startswith("policy.")]
            return State({name: stored.get_tensor(name) for name in names}, blueprint)
    except FileNotFoundError:
        raise DamagedFileError(f"{path} is missing") from None


def weights_digest(weights: dict[str, Tensor]) -> str:
    """SHA-256 of the names and bytes of a policy's tensors, normalisers included."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
