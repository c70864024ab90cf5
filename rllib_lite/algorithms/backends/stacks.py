"""Dense networks as one operation of autograd, computed by `kernels`, for any loss round them."""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_lite.algorithms.optimizer import BETAS, EPSILON, FlatAdam, Places
from rllib_lite.kernels import passes
from rllib_lite.kernels.layout import LINE, TILE, Layout, aligned, padded

_SHARED_WORK = 2**23
"""Rows times weights from which a pass is cut in two. That decides the order of its sums."""
_HELPER = functools.cache(lambda: ThreadPoolExecutor(1, "kernel"))
_FROZEN = np.zeros(0, np.float32)


class Stacks:
    """`stacks` are parts of `module` that have one shape and read the same features.

    Their parameters become views into the tables that the kernels read, so nothing is copied.
    """

    def __init__(self, module: nn.Module, stacks: Sequence[Any], threads: int) -> None:
        layers = [list(stack)[::2] for stack in stacks]
        inputs, *hidden = (layer.in_features for layer in layers[0])
        self._outputs, self._is_shared = layers[0][-1].out_features, threads > 1
        self._layout = layout = Layout(hidden, inputs, [self._outputs] * len(stacks), 0)
        places: Places = {}
        for own, entries in zip(layers, layout.layers.tolist(), strict=True):
            for layer, (at, _, _, stride, *_) in zip(own, entries, strict=True):
                places |= {layer.bias: ((1,), at), layer.weight: ((1, stride), at + stride)}
        self.optimizer = FlatAdam(module, places, layout.size)
        weights, means, squares = (own.numpy() for own in self.optimizer.vectors)
        self._gradient, self._second = self.optimizer.gradient.numpy(), aligned(layout.size)
        self._vectors = weights, self._gradient, means, squares, aligned(LINE)
        is_tanh = any(isinstance(layer, nn.Tanh) for layer in stacks[0])
        self._networks = [(own, weights, is_tanh) for own in layout.layers]
        self._errors = layout.errors(), layout.errors()
        self._spare: dict[int, list[np.ndarray]] = {}
        """Room for the values of so many tiles, to be used again."""
        self._anchor = torch.zeros((), requires_grad=True)

    def __call__(self, features: Tensor, frozen: bool) -> Tensor:
        """[stacks, rows, outputs]. If `frozen`, no gradient goes to the weights."""
        if torch.is_grad_enabled() and (features.requires_grad or not frozen):
            return _Pass.apply(features, self._anchor, self, frozen)
        outputs, values = self.forward(features, keeps=False)
        self._spare[values.shape[1]].append(values)
        return outputs

    def step(self, rate: float, max_norm: float | None) -> None:
        self.optimizer.steps_taken = count = self.optimizer.steps_taken + 1
        passes.step(*self._vectors, (rate, *BETAS, EPSILON), count, max_norm or math.inf)

    def forward(self, features: Tensor, *, keeps: bool) -> tuple[Tensor, np.ndarray]:
        """The outputs, and the values of all layers if it `keeps` them for `backward`."""
        given = np.ascontiguousarray(features.numpy(force=True))
        values = self._room(math.ceil(len(given) / TILE) if keeps else 2)
        outputs = np.empty((len(self._networks), len(given), self._outputs), np.float32)

        def job(side: int, member: int, rows: slice) -> None:
            room = values[member, rows.start // TILE :] if keeps else values[0, side : side + 1]
            passes.forward_rows(*self._networks[member], room, given[rows], outputs[member, rows])

        self._run(job, len(given))
        return torch.from_numpy(outputs), values

    def backward(self, values: np.ndarray, by_outputs: Tensor, frozen: bool, width: int) -> Tensor:
        """Add to the gradient. Returns the derivatives by the first `width` features."""
        given = np.ascontiguousarray(by_outputs.numpy())
        by_features = np.empty((*given.shape[:2], width), np.float32)

        def job(side: int, member: int, rows: slice) -> None:
            passes.backward_rows(
                *self._networks[member],
                values[member, rows.start // TILE :],
                self._errors[side],
                given[member, rows],
                _FROZEN if frozen else self._second if rows.start else self._gradient,
                not rows.start,
                by_features[member, rows],
            )

        if self._run(job, given.shape[1]) and not frozen:
            self._gradient[: len(self._second)] += self._second
        self._spare[values.shape[1]].append(values)
        return torch.from_numpy(by_features.sum(0))

    def _run(self, job: Callable[[int, int, slice], None], rows: int) -> bool:
        """Do `job` for all members and rows, on two sides. Returns whether the rows were cut."""
        members, whole = range(len(self._networks)), slice(0, rows)
        is_large = rows * self._layout.size >= _SHARED_WORK
        if is_cut := is_large and len(members) == 1 and rows > TILE:
            middle = padded(rows // 2, TILE)
            sides = [[(0, slice(0, middle))], [(0, slice(middle, rows))]]
        else:
            sides = [[(member, whole) for member in members[side::2]] for side in (0, 1)]

        def work(side: int) -> None:
            for member, own in sides[side]:
                job(side, member, own)

        helped = _HELPER().submit(work, 1) if is_large and self._is_shared and sides[1] else None
        work(0)
        if helped and not helped.cancel():  # A helper that has not begun is not waited for.
            helped.result()
        else:
            work(1)
        return is_cut

    def _room(self, tiles: int) -> np.ndarray:
        if spare := self._spare.setdefault(tiles, []):
            return spare.pop()
        one, shape = self._layout.values(), (len(self._networks), tiles, -1)
        room = aligned(len(self._networks) * tiles * len(one)).reshape(shape)
        room[:] = one
        return room


class _Pass(torch.autograd.Function):
    """The anchor makes autograd call `backward` also where the features need no gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, anchor: Tensor, stacks: Stacks, frozen: bool) -> Tensor:
        outputs, values = stacks.forward(features, keeps=True)
        ctx.kept = stacks, values, frozen, features.shape[1] * features.requires_grad
        return outputs

    @staticmethod
    def backward(ctx: Any, *by_outputs: Tensor) -> tuple[Tensor | None, ...]:
        stacks, values, frozen, width = vars(ctx).pop("kept")  # Its room is then used again.
        by_features = stacks.backward(values, by_outputs[0], frozen, width)
        return by_features if width else None, None, None, None
