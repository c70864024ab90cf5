"""The forward and backward pass of dense layers, for one tile of steps. `layout` has the forms."""

import numpy as np
from numpy import float32, ndarray

from rllib_lite.kernels.compiling import NO, inner
from rllib_lite.kernels.layout import ABOVE, AT, BELOW, INPUTS, LANES, OUTPUTS, ROWS, STRIDE, TILE
from rllib_lite.kernels.vectors import multiply_add, narrow_block, turn_square, wide_block

_ZERO, _ONE, _FLAT = float32(0), float32(1), float32(8)


def _lambert(terms: int) -> list[tuple[float32, ...]]:
    """P and Q, highest power first, where x P(x²) / Q(x²) is tanh's continued fraction so far."""
    above, below = np.poly1d([2.0 * terms - 1]), np.poly1d([1.0])
    for odd in range(2 * terms - 3, 0, -2):
        above, below = odd * above + np.poly1d([1, 0]) * below, above
    return [tuple(float32(own / above(0)) for own in part.coeffs) for part in (below, above)]


_P, _Q = _lambert(13)  # Within 1e-6 of tanh.


@inner
def _activate(values: ndarray, is_tanh: bool) -> None:
    if not is_tanh:
        for at in range(len(values)):
            values[at] = _ZERO if values[at] < 0 else values[at]
        return
    for at in range(len(values)):
        x = _FLAT if values[at] > _FLAT else values[at]
        x = -_FLAT if x < -_FLAT else x
        square, p, q = x * x, _ZERO, _ZERO
        for coefficient in _P:
            p = multiply_add(p, square, coefficient)
        for coefficient in _Q:
            q = multiply_add(q, square, coefficient)
        values[at] = x * p / q


@inner
def _through_activation(errors: ndarray, values: ndarray, is_tanh: bool) -> None:
    if is_tanh:
        for at in range(len(errors)):
            errors[at] *= _ONE - values[at] * values[at]
    else:
        for at in range(len(errors)):
            errors[at] = errors[at] if values[at] > 0 else _ZERO


@inner
def _multiply(
    shape: tuple[int, int, int],
    a: ndarray,
    a_is: tuple[int, int, int],
    b: ndarray,
    b_is: tuple[int, int],
    c: ndarray,
    c_is: tuple[int, int],
    adds: bool,
) -> None:
    """c[rows, columns] from a[rows, depth] and b[depth, columns], rounded up to whole blocks."""
    (rows, columns, depth), column = shape, 0
    while column < columns:
        is_wide = columns - column > 3 * LANES
        for row in range(0, rows, ROWS):
            own_a, own_b = (a_is[0] + row * a_is[1], a_is[1], a_is[2]), (b_is[0] + column, b_is[1])
            own_c = c_is[0] + row * c_is[1] + column, c_is[1]
            if is_wide:
                wide_block(depth, a, own_a, b, own_b, c, own_c, adds)
            else:
                narrow_block(depth, a, own_a, b, own_b, c, own_c, adds)
        column += 4 * LANES if is_wide else LANES


@inner
def load(values: ndarray, features: ndarray, row: int, column: int) -> None:
    """Make a row of `features` the input of a tile's column."""
    for at in range(features.shape[1]):
        values[np.uint64((1 + at) * TILE + column)] = features[np.uint64(row), at]


@inner
def load_tile(values: ndarray, features: ndarray, first: int, count: int) -> None:
    """Spare columns repeat the last row, and get no error."""
    for column in range(TILE):
        load(values, features, first + min(column, count - 1), column)


@inner
def clear_outputs(layers: ndarray, values: ndarray, errors: ndarray) -> None:
    """Make the derivatives by the outputs zero, with the padding that `backward` reads."""
    fresh = errors[layers[-1, ABOVE] : len(values)]
    for at in range(len(fresh)):
        fresh[at] = 0


@inner
def forward(layers: ndarray, weights: ndarray, values: ndarray, count: int, is_tanh: bool) -> int:
    """Of a tile's first `count` steps. Returns where in `values` the outputs lie."""
    out = 0
    for level in range(len(layers)):
        layer = layers[level]
        shape, out = (layer[OUTPUTS], count, 1 + layer[INPUTS]), layer[ABOVE] + TILE
        table = layer[AT], 1, layer[STRIDE]
        _multiply(shape, weights, table, values, (layer[BELOW], TILE), values, (out, TILE), NO)
        if level + 1 < len(layers) and count > 3 * LANES:
            _activate(values[out : out + layer[OUTPUTS] * TILE], is_tanh)
        elif level + 1 < len(layers):
            for at in range(out, out + layer[OUTPUTS] * TILE, TILE):
                _activate(values[at : at + (count + LANES - 1) // LANES * LANES], is_tanh)
    return out


@inner
def backward(
    layers: ndarray,
    weights: ndarray,
    values: ndarray,
    errors: ndarray,
    gradient: ndarray,
    is_tanh: bool,
    adds: bool,
    to_inputs: bool,
) -> None:
    """After `forward`, given the derivatives by the outputs in the same place of `errors`.

    An empty `gradient` is not computed. With `to_inputs`, `errors` gets those by the inputs too.
    """
    turned = len(values)
    for level in range(len(layers) - 1, -1, -1):
        layer = layers[level]
        inputs, outputs, stride = layer[INPUTS], layer[OUTPUTS], layer[STRIDE]
        out, below = layer[ABOVE] + TILE, layer[BELOW] + TILE
        if len(gradient):
            for row in range(0, outputs, LANES):
                for step in range(0, TILE, LANES):
                    here, there = out + row * TILE + step, turned + step * stride + row
                    turn_square(errors, here, TILE, errors, there, stride)
            shape, read = (1 + inputs, outputs, TILE), (layer[BELOW], TILE, 1)
            _multiply(
                shape, values, read, errors, (turned, stride), gradient, (layer[AT], stride), adds
            )
        if level or to_inputs:
            shape, table = (inputs, TILE, outputs), (layer[AT] + stride, stride, 1)
            _multiply(shape, weights, table, errors, (out, TILE), errors, (below, TILE), NO)
        if level:
            _through_activation(errors[below : below + inputs * TILE], values[below:], is_tanh)
