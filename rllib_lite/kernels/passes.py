"""A dense network's two passes and its optimiser as calls of their own, for any loss."""

import math

import numba
from numpy import ndarray

from rllib_lite.kernels.adam import adam, squared_norm
from rllib_lite.kernels.compiling import NO, WHOLE_TILE, Floats, Table, entry
from rllib_lite.kernels.dense import backward, clear_outputs, forward, load_tile
from rllib_lite.kernels.layout import ABOVE, TILE

_NETWORK = numba.int64[:, ::1], Floats, numba.boolean, Table


@entry(*_NETWORK, Table, Table)
def forward_rows(
    layers: ndarray,
    weights: ndarray,
    is_tanh: bool,
    values: ndarray,
    features: ndarray,
    outputs: ndarray,
) -> None:
    """`values` has a row for each tile if `backward_rows` is to follow, and else needs only one."""
    for first in range(0, len(features), TILE):
        room, count = values[first // TILE % len(values)], min(len(features) - first, TILE)
        load_tile(room, features, first, count)
        out = forward(layers, weights, room, WHOLE_TILE, is_tanh)
        for column in range(count):
            for at in range(outputs.shape[1]):
                outputs[first + column, at] = room[out + at * TILE + column]


@entry(*_NETWORK, Floats, Table, Floats, Table)
def backward_rows(
    layers: ndarray,
    weights: ndarray,
    is_tanh: bool,
    values: ndarray,
    errors: ndarray,
    by_outputs: ndarray,
    gradient: ndarray,
    by_features: ndarray,
) -> None:
    """Add to `gradient`, and fill `by_features`. Either may be empty."""
    out, width = layers[-1, ABOVE] + TILE, by_features.shape[1]
    for first in range(0, len(by_outputs), TILE):
        room, count = values[first // TILE], min(len(by_outputs) - first, TILE)
        clear_outputs(layers, room, errors)
        for column in range(count):
            for at in range(by_outputs.shape[1]):
                errors[out + at * TILE + column] = by_outputs[first + column, at]
        backward(layers, weights, room, errors, gradient, is_tanh, not NO, width > 0)
        for column in range(count):
            for at in range(width):
                by_features[first + column, at] = errors[(1 + at) * TILE + column]


@entry(*[Floats] * 5, numba.types.UniTuple(numba.float64, 4), numba.float64, numba.float64)
def step(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    room: ndarray,
    rules: tuple[float, float, float, float],
    count: float,
    max_norm: float,
) -> None:
    """Clip the gradient, take Adam's step, and leave the gradient zero."""
    norm = math.sqrt(squared_norm(gradient, room)) if max_norm < math.inf else 0.0
    adam(
        weights, gradient, means, squares, rules, count, max_norm / norm if norm > max_norm else 1.0
    )
    for at in range(len(gradient)):
        gradient[at] = 0
