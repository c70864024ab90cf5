"""Tensors that are sharded over several learners, and the rows that each of them holds.

FSDP2 makes every weight a `DTensor`, which is cut along its first axis. The functions here also
take plain tensors, so that most code need not ask which kind it has.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_sharded(tensor: Tensor) -> bool:
    """Whether `tensor` is a `DTensor`. Importing that class would cost every run a second."""
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    """The rows of `tensor` that this learner holds, as a view. A plain tensor is returned as is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def rows_of_shard(rows: int, rank: int, shards: int) -> range:
    """Which of a tensor's `rows` the shard number `rank` has. The last shards may have none."""
    rows_per_shard = math.ceil(rows / shards)
    start = min(rank * rows_per_shard, rows)
    stop = min(start + rows_per_shard, rows)
    return range(start, stop)


def own_rows(rows: int, mesh: DeviceMesh) -> range:
    """Which of a tensor's `rows` this learner holds, if it is sharded over `mesh`."""
    return rows_of_shard(rows, mesh.get_local_rank(), mesh.size())


def as_sharded(own_part: Tensor, shape: Sequence[int], mesh: DeviceMesh) -> Tensor:
    """The tensor of `shape` that is sharded over `mesh`, given this learner's rows of it."""
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(own_part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def copy_into(target: Any, source: Tensor) -> None:
    """Copy `source` into `target`. A sharded target takes only its own rows of a whole source."""
    if is_sharded(target) and not is_sharded(source):
        rows = own_rows(len(source), target.device_mesh)
        source = source[rows.start : rows.stop]
    local_part(target).detach().copy_(local_part(source))
