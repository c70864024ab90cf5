"""Dense networks as one operation of autograd, computed by `kernels`, for any loss round them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam, Places
from rllib_lite.kernels import passes
from rllib_lite.kernels.layout import LINE, TILE, WeightLayout, aligned


class CompiledLayers:
    """`stacks` are parts of `module` that have one shape and read the same features.

    Their parameters become views into the tables that the kernels read, so nothing is copied.
    """

    def __init__(self, module: nn.Module, stacks: Sequence[Any]) -> None:
        layers = [list(stack)[::2] for stack in stacks]
        inputs, *hidden = (layer.in_features for layer in layers[0])
        self._outputs = layers[0][-1].out_features
        self.layout = layout = WeightLayout(hidden, inputs, [self._outputs] * len(stacks), 0)
        places: Places = {}
        for own, entries in zip(layers, layout.layers.tolist(), strict=True):
            for layer, (at, _, _, stride, *_) in zip(own, entries, strict=True):
                places |= {layer.bias: ((1,), at), layer.weight: ((1, stride), at + stride)}
        self.optimizer = FlatAdam(module, places, layout.size)
        self.weights, self.means, self.squares = (own.numpy() for own in self.optimizer.vectors)
        self.is_tanh = any(isinstance(layer, nn.Tanh) for layer in stacks[0])
        self._gradient, self._errors = self.optimizer.gradient.numpy(), layout.errors()
        self._line, self._anchor = aligned(LINE), torch.zeros((), requires_grad=True)
        self._spare: dict[int, list[np.ndarray]] = {}
        """Room for the values of so many tiles, to be used again."""

    def __call__(self, features: Tensor, frozen: bool) -> Tensor:
        """[stacks, rows, outputs]. If `frozen`, no gradient goes to the weights."""
        if torch.is_grad_enabled() and (features.requires_grad or not frozen):
            return _Pass.apply(features, self._anchor, self, frozen)
        outputs, values = self.forward(features, tiles=1)
        self._spare[1].append(values)
        return outputs

    def step(self, rate: float, max_norm: float | None) -> None:
        self.optimizer.steps_taken = count = self.optimizer.steps_taken + 1
        vectors = self.weights, self._gradient, self.means, self.squares, self._line
        passes.step(*vectors, (rate, *BETAS, EPSILON), count, max_norm or math.inf)

    def room(self, tiles: int) -> np.ndarray:
        """For the values of all layers, [stacks, tiles, ...]."""
        if spare := self._spare.setdefault(tiles, []):
            return spare.pop()
        one, members = self.layout.values(), len(self.layout.layers)
        room = aligned(members * tiles * len(one)).reshape(members, tiles, -1)
        room[:] = one
        return room

    def forward(self, features: Tensor, tiles: int) -> tuple[Tensor, np.ndarray]:
        """The outputs, and all values of the last `tiles` tiles."""
        given, values = np.ascontiguousarray(features.numpy(force=True)), self.room(tiles)
        outputs = np.empty((len(values), len(given), self._outputs), np.float32)
        for layers, room, own in zip(self.layout.layers, values, outputs, strict=True):
            passes.forward_rows(layers, self.weights, self.is_tanh, room, given, own)
        return torch.from_numpy(outputs), values

    def backward(self, values: np.ndarray, by_outputs: Tensor, frozen: bool, width: int) -> Tensor:
        """Add to the gradient. Returns the derivatives by the first `width` features."""
        given = np.ascontiguousarray(by_outputs.numpy())
        by_features = np.empty((*given.shape[:2], width), np.float32)
        gradient = self._gradient[:0] if frozen else self._gradient
        for at, layers in enumerate(self.layout.layers):
            network = layers, self.weights, self.is_tanh, values[at], self._errors
            passes.backward_rows(*network, given[at], gradient, by_features[at])
        self._spare[values.shape[1]].append(values)
        return torch.from_numpy(by_features.sum(0))


class _Pass(torch.autograd.Function):
    """The anchor makes autograd call `backward` also where the features need no gradient."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, anchor: Tensor, stacks: CompiledLayers, frozen: bool
    ) -> Tensor:
        outputs, values = stacks.forward(features, math.ceil(len(features) / TILE))
        ctx.kept = stacks, values, frozen, features.shape[1] * features.requires_grad
        return outputs

    @staticmethod
    def backward(ctx: Any, *by_outputs: Tensor) -> tuple[Tensor | None, ...]:
        stacks, values, frozen, width = vars(ctx).pop("kept")  # Its room is then used again.
        by_features = stacks.backward(values, by_outputs[0], frozen, width)
        return by_features if width else None, None, None, None
