"""`State`: a checkpoint's tensors by name, whether they are in memory or still in their files."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_lite.base.peers import ALONE, Peers
from rllib_lite.base.sharding import local_part
from rllib_lite.storage.state_files import PolicySpec

POLICY = "policy"
"""The first part of the names of the policy's tensors."""


class StoredTensors(Mapping[str, Tensor]):
    """Tensors that are read from their files at each access, and not kept.

    A large model can so be loaded or exported with only one of its tensors in memory at a time.
    """

    def __init__(self, readers: dict[str, Callable[[], Tensor]]) -> None:
        self.readers = readers

    def __getitem__(self, name: str) -> Tensor:
        return self.readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.readers

    def __iter__(self) -> Iterator[str]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


class State(NamedTuple):
    """The tensors of a checkpoint, and the spec from which its policy is built."""

    tensors: Mapping[str, Tensor]
    """The policy's tensors under `policy.`, and the algorithm's under its attributes' names."""
    spec: PolicySpec

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """The policy's tensors, without their prefix."""
        return section(self.tensors, POLICY)


def section(tensors: Mapping[str, Tensor], part: str) -> Mapping[str, Tensor]:
    """The tensors of one part of a learner's state, without the prefix. None is read for this."""
    prefix = f"{part}."
    names = {name.removeprefix(prefix): name for name in tensors if name.startswith(prefix)}
    if isinstance(tensors, StoredTensors):
        return StoredTensors({short: tensors.readers[name] for short, name in names.items()})
    return {short: tensors[name] for short, name in names.items()}


def weights_digest(weights: Mapping[str, Tensor], peers: Peers = ALONE) -> str:
    """SHA-256 of the names and bytes of a policy's tensors, normalisers included.

    Sharded learners each take that of their own rows. The result is the SHA-256 of their digests.
    """
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(raw_bytes(local_part(weights[name])))
    if peers.mesh is not None:
        digest = hashlib.sha256(b"".join(peers.gather(digest.digest())))
    return digest.hexdigest()


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of `tensor`. They are copied only from a GPU, or if they are not contiguous."""
    flat = tensor.cpu().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy().data
