"""Sharding a language model over the learners, with PyTorch's FSDP2.

Each block of the model is a unit, whose whole weights exist only while it computes. The rest, which
is mainly the embeddings, is one more unit that is whole during a pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.modeling_layers import GradientCheckpointingLayer

from rllib_lite.base.peers import Peers

T = TypeVar("T")


class ShardedModel(nn.Module):
    """FSDP2's root module. Whatever uses the model must do so inside a call of this one."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        super().__init__()
        self.model = model
        self.peers = peers

    def forward(self, compute: Callable[[], T]) -> T:
        """Return `compute()`, during which the embeddings are whole. All learners must call this.

        FSDP2 hooks into the backward pass at the tensors in the result.
        """
        return compute()


@dataclass(frozen=True)
class Sharding:
    """How the learners `peers` shard a model, and whether they then compute in bfloat16."""

    peers: Peers
    in_bfloat16: bool

    @property
    def mesh(self) -> DeviceMesh:
        """The devices of the learners."""
        assert self.peers.mesh is not None
        return self.peers.mesh

    def apply(self, model: Any, frozen_dtype: torch.dtype) -> ShardedModel:
        """Shard `model` in place, and move it to the mesh's device.

        Its weights should still be mapped from their files: they are read a unit at a time. Those
        that are trained become float32, and the others `frozen_dtype`.
        """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        precision = MixedPrecisionPolicy()
        if self.in_bfloat16:
            precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        root: Any = ShardedModel(model, self.peers)
        for unit in [*blocks_of(model), root]:
            self._read_weights(unit, frozen_dtype)
            # Left to itself the root stays whole after a pass, and an update would miss it.
            fully_shard(unit, mesh=self.mesh, mp_policy=precision, reshard_after_forward=True)
        # In a mixture, one learner's rows may reach an expert that another's do not.
        root.set_reduce_scatter_unused_params(True)
        # The first pass fixes which weights are trained. It must not be one without the adapter.
        with torch.no_grad():
            root(lambda: None)
        return root

    def _read_weights(self, unit: nn.Module, frozen_dtype: torch.dtype) -> None:
        """Bring the weights of `unit` that are not sharded yet to the device, in their dtypes."""
        from torch.distributed.tensor import DTensor

        for parameter in unit.parameters():
            if not isinstance(parameter, DTensor):
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                parameter.data = parameter.data.to(self.mesh.device_type).to(dtype)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks of a Hugging Face model, such as its decoder layers."""
    if isinstance(model, GradientCheckpointingLayer):
        return [model]
    return [block for child in model.children() for block in blocks_of(child)]
