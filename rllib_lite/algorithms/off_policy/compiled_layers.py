"""Dense networks that `kernels/passes.py` computes, as one operation of autograd.

On the fast path on a CPU, each `Network` has one of these. The loss round it can be any torch code.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam, Place
from rllib_lite.kernels import passes
from rllib_lite.kernels.adam import AdamSettings
from rllib_lite.kernels.layout import LINE, STRIDE, TABLE, TILE, WeightLayout, aligned


def adam_settings(learning_rate: float) -> AdamSettings:
    """The hyperparameters of `FlatAdam`, as the kernels take them."""
    return AdamSettings(float(learning_rate), *BETAS, EPSILON)


class CompiledLayers:
    """An ensemble of dense networks with its optimiser, computed by the kernels.

    The parameters become views into the tables that the kernels read, so nothing is copied.

    Args:
        module: All of its parameters are optimised.
        stacks: The parts of `module` that the kernels compute. Each alternates linear layers and
            activations. All have the same shape, and read the same features.
    """

    def __init__(self, module: nn.Module, stacks: Sequence[Any]) -> None:
        linears_of_stacks = [list(stack)[::2] for stack in stacks]
        inputs, *hidden = [linear.in_features for linear in linears_of_stacks[0]]
        self._outputs = linears_of_stacks[0][-1].out_features
        self.layout = WeightLayout(hidden, inputs, [self._outputs] * len(stacks), loose=0)
        self.is_tanh = any(isinstance(layer, nn.Tanh) for layer in stacks[0])

        # A layer's table has the bias in its first row, and the transposed weight below that.
        places: dict[Tensor, Place] = {}
        for linears, layers in zip(linears_of_stacks, self.layout.layers.tolist(), strict=True):
            for linear, layer in zip(linears, layers, strict=True):
                places[linear.bias] = Place((1,), layer[TABLE])
                places[linear.weight] = Place((1, layer[STRIDE]), layer[TABLE] + layer[STRIDE])
        self.optimizer = FlatAdam(module, places, self.layout.size)

        weights, means, squares = self.optimizer.vectors
        self.weights = weights.numpy()
        self.means = means.numpy()
        self.squares = squares.numpy()
        self._gradient = self.optimizer.gradient.numpy()
        self._deltas = self.layout.deltas()
        self._norm_scratch = aligned(LINE)
        self._anchor = torch.zeros((), requires_grad=True)
        """An input that makes autograd call `backward` even if the features need no gradient."""
        self._free_buffers: dict[int, list[np.ndarray]] = {}
        """Buffers of activations that can be used again, by their number of tiles."""

    def __call__(self, features: Tensor, frozen: bool) -> Tensor:
        """The outputs, [stacks, rows, outputs]. If `frozen`, no gradient goes to the weights."""
        if torch.is_grad_enabled() and (features.requires_grad or not frozen):
            return _DensePass.apply(features, self._anchor, self, frozen)
        outputs, activations = self.forward(features, tiles=1)
        self._release(activations)
        return outputs

    def step(self, learning_rate: float, max_norm: float | None) -> None:
        """Clip the gradient to `max_norm`, take a step of Adam, and set the gradient to zero."""
        step_number = self.optimizer.steps_taken + 1
        self.optimizer.steps_taken = step_number
        passes.step(
            self.weights,
            self._gradient,
            self.means,
            self.squares,
            self._norm_scratch,
            adam_settings(learning_rate),
            step_number,
            max_norm or math.inf,
        )

    def activation_buffer(self, tiles: int) -> np.ndarray:
        """A scratch buffer for the activations of all layers, [stacks, tiles, ...]."""
        free_buffers = self._free_buffers.setdefault(tiles, [])
        if free_buffers:
            return free_buffers.pop()
        blank = self.layout.values()
        stacks = len(self.layout.layers)
        buffer = aligned(stacks * tiles * len(blank)).reshape(stacks, tiles, -1)
        buffer[:] = blank
        return buffer

    def forward(self, features: Tensor, tiles: int) -> tuple[Tensor, np.ndarray]:
        """The outputs for `features`, and the activations of the last `tiles` tiles of rows."""
        rows = np.ascontiguousarray(features.numpy(force=True))
        activations = self.activation_buffer(tiles)
        outputs = np.empty((len(activations), len(rows), self._outputs), np.float32)
        for stack, layers in enumerate(self.layout.layers):
            passes.forward_rows(
                layers, self.weights, self.is_tanh, activations[stack], rows, outputs[stack]
            )
        return torch.from_numpy(outputs), activations

    def backward(
        self, activations: np.ndarray, output_grads: Tensor, frozen: bool, width: int
    ) -> Tensor:
        """Backpropagate `output_grads`, and return the derivatives by the first `width` features.

        The weights' gradient is added to, unless `frozen`. `activations` comes from `forward`, and
        is free to be used again afterwards.
        """
        output_arrays = np.ascontiguousarray(output_grads.numpy())
        stacks, rows, _ = output_arrays.shape
        feature_grads = np.empty((stacks, rows, width), np.float32)
        gradient = self._gradient[:0] if frozen else self._gradient
        for stack, layers in enumerate(self.layout.layers):
            passes.backward_rows(
                layers,
                self.weights,
                self.is_tanh,
                activations[stack],
                self._deltas,
                output_arrays[stack],
                gradient,
                feature_grads[stack],
            )
        self._release(activations)
        return torch.from_numpy(feature_grads.sum(0))

    def _release(self, activations: np.ndarray) -> None:
        tiles = activations.shape[1]
        self._free_buffers[tiles].append(activations)


class _DensePass(torch.autograd.Function):
    """Connects the two passes of `CompiledLayers` to autograd."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, anchor: Tensor, layers: CompiledLayers, frozen: bool
    ) -> Tensor:
        outputs, activations = layers.forward(features, math.ceil(len(features) / TILE))
        ctx.layers = layers
        ctx.activations = activations
        ctx.frozen = frozen
        ctx.width = features.shape[1] if features.requires_grad else 0
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        # The buffer is about to be used again, so a second backward pass must not find it here.
        activations = vars(ctx).pop("activations")
        feature_grads = ctx.layers.backward(activations, output_grads[0], ctx.frozen, ctx.width)
        return (feature_grads if ctx.width else None), None, None, None
