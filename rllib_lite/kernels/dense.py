"""The forward and the backward pass of a dense network, for one tile of steps.

Every other kernel runs its networks through these. `layout.py` explains the arrays: `layers`
describes one network, `activations` has a block of rows for each layer and a column for each step,
and `deltas` has the loss's derivative by each activation at the same position.
"""

import numpy as np
from numpy import float32, ndarray

from rllib_lite.kernels.compiling import FALSE, inner
from rllib_lite.kernels.layout import (
    INPUT_BLOCK,
    INPUTS,
    LANES,
    OUTPUT_BLOCK,
    OUTPUTS,
    ROWS,
    STRIDE,
    TABLE,
    TILE,
)
from rllib_lite.kernels.vectors import multiply_add, narrow_block, transpose_square, wide_block

# Plain literals would turn the float32 arithmetic into float64.
_ZERO = float32(0)
_ONE = float32(1)
_TANH_LIMIT = float32(8)
"""Inputs of tanh are clamped to this size, beyond which it is flat."""


def _tanh_polynomials(terms: int) -> tuple[tuple[float32, ...], tuple[float32, ...]]:
    """The coefficients of P and Q, highest power first, in tanh(x) ≈ x P(x²) / Q(x²).

    They come from so many `terms` of Lambert's continued fraction x / (1 + x² / (3 + x² / ...)).
    """
    x_squared = np.poly1d([1, 0])
    p = np.poly1d([1.0])
    q = np.poly1d([2.0 * terms - 1])
    for odd in range(2 * terms - 3, 0, -2):  # From the innermost term out: q/p = odd + x² p/q.
        next_q = odd * q + x_squared * p
        p = q
        q = next_q
    p_coefficients = tuple(float32(coefficient / q(0)) for coefficient in p.coeffs)
    q_coefficients = tuple(float32(coefficient / q(0)) for coefficient in q.coeffs)
    return p_coefficients, q_coefficients


_P, _Q = _tanh_polynomials(13)  # Within 1e-6 of tanh.


@inner
def _activate(activations: ndarray, is_tanh: bool) -> None:
    """Apply tanh or ReLU in place."""
    if not is_tanh:
        for i in range(len(activations)):
            activations[i] = _ZERO if activations[i] < 0 else activations[i]
        return
    for i in range(len(activations)):
        x = _TANH_LIMIT if activations[i] > _TANH_LIMIT else activations[i]
        x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
        square = x * x
        p = _ZERO
        q = _ZERO
        for coefficient in _P:
            p = multiply_add(p, square, coefficient)
        for coefficient in _Q:
            q = multiply_add(q, square, coefficient)
        activations[i] = x * p / q


@inner
def _activation_backward(deltas: ndarray, activations: ndarray, is_tanh: bool) -> None:
    """Multiply `deltas` by the slope at each output y: 1 - y² for tanh, and 1 or 0 for ReLU."""
    if is_tanh:
        for i in range(len(deltas)):
            deltas[i] *= _ONE - activations[i] * activations[i]
    else:
        for i in range(len(deltas)):
            deltas[i] = deltas[i] if activations[i] > 0 else _ZERO


@inner
def _multiply(
    shape: tuple[int, int, int],
    a: ndarray,
    a_view: tuple[int, int, int],
    b: ndarray,
    b_view: tuple[int, int],
    c: ndarray,
    c_view: tuple[int, int],
    accumulate: bool,
) -> None:
    """Compute c[rows, columns] = a[rows, depth] @ b[depth, columns] within flat arrays.

    Args:
        shape: (rows, columns, depth). Rows and columns are rounded up to whole blocks.
        a_view: The matrix's start, row stride and column stride in `a`.
        b_view: The matrix's start and row stride in `b`.
        c_view: The matrix's start and row stride in `c`.
        accumulate: Add the product to c, and do not overwrite it.
    """
    rows, columns, depth = shape
    a_start, a_row_stride, a_column_stride = a_view
    b_start, b_stride = b_view
    c_start, c_stride = c_view
    column = 0
    while column < columns:
        is_wide = columns - column > 3 * LANES
        for row in range(0, rows, ROWS):
            a_block = (a_start + row * a_row_stride, a_row_stride, a_column_stride)
            b_block = (b_start + column, b_stride)
            c_block = (c_start + row * c_stride + column, c_stride)
            if is_wide:
                wide_block(depth, a, a_block, b, b_block, c, c_block, accumulate)
            else:
                narrow_block(depth, a, a_block, b, b_block, c, c_block, accumulate)
        column += 4 * LANES if is_wide else LANES


@inner
def load(activations: ndarray, features: ndarray, row: int, column: int) -> None:
    """Copy `features[row]` into one column of the network's inputs."""
    for feature in range(features.shape[1]):
        # Unsigned indices spare Numba's check for negative ones.
        position = np.uint64((1 + feature) * TILE + column)
        activations[position] = features[np.uint64(row), feature]


@inner
def load_tile(activations: ndarray, features: ndarray, first: int, count: int) -> None:
    """Copy `count` rows of `features`, from row `first` on, into the network's inputs.

    Spare columns repeat the last row. Callers leave their deltas at zero.
    """
    for column in range(TILE):
        load(activations, features, first + min(column, count - 1), column)


@inner
def clear_output_deltas(layers: ndarray, activations: ndarray, deltas: ndarray) -> None:
    """Set the deltas of the network's outputs to zero, with the padding that `backward` reads."""
    output_block = deltas[layers[-1, OUTPUT_BLOCK] : len(activations)]
    for i in range(len(output_block)):
        output_block[i] = 0


@inner
def forward(
    layers: ndarray, weights: ndarray, activations: ndarray, count: int, is_tanh: bool
) -> int:
    """Run the network on the first `count` columns of the inputs that have been loaded.

    Returns `out`: output `u` of the step in column `c` is `activations[out + u * TILE + c]`.
    """
    out = 0
    for level in range(len(layers)):
        layer = layers[level]
        out = layer[OUTPUT_BLOCK] + TILE  # Past the block's row of ones.

        # outputs[outputs, steps] = table.T[outputs, 1 + inputs] @ inputs[1 + inputs, steps]
        shape = (layer[OUTPUTS], count, 1 + layer[INPUTS])
        table_view = (layer[TABLE], 1, layer[STRIDE])
        input_view = (layer[INPUT_BLOCK], TILE)
        output_view = (out, TILE)
        _multiply(
            shape, weights, table_view, activations, input_view, activations, output_view, FALSE
        )

        is_hidden = level + 1 < len(layers)
        end = out + layer[OUTPUTS] * TILE
        if is_hidden and count > 3 * LANES:
            _activate(activations[out:end], is_tanh)
        elif is_hidden:  # With few steps, only the vectors that hold them are worth the time.
            used_columns = (count + LANES - 1) // LANES * LANES
            for row_start in range(out, end, TILE):
                _activate(activations[row_start : row_start + used_columns], is_tanh)
    return out


@inner
def backward(
    layers: ndarray,
    weights: ndarray,
    activations: ndarray,
    deltas: ndarray,
    gradient: ndarray,
    is_tanh: bool,
    accumulate: bool,
    to_inputs: bool,
) -> None:
    """Backpropagate through the network, after `forward` on a whole tile.

    Args:
        deltas: On entry, holds the loss's derivatives by the network's outputs.
        gradient: Gets the derivatives by the weights. If it is empty, they are not computed.
        accumulate: Add to `gradient`, and do not overwrite it.
        to_inputs: Also leave the derivatives by the network's inputs in `deltas`.
    """
    transposed = len(activations)  # Where the spare space at the end of `deltas` starts.
    for level in range(len(layers) - 1, -1, -1):
        layer = layers[level]
        inputs = layer[INPUTS]
        outputs = layer[OUTPUTS]
        stride = layer[STRIDE]
        first_input = layer[INPUT_BLOCK] + TILE
        first_output = layer[OUTPUT_BLOCK] + TILE

        if len(gradient):
            # gradient[1 + inputs, outputs] = inputs[1 + inputs, steps] @ deltas.T[steps, outputs]
            # The product needs contiguous rows on its right, so the deltas are transposed first.
            for row in range(0, outputs, LANES):
                for step in range(0, TILE, LANES):
                    source = first_output + row * TILE + step
                    destination = transposed + step * stride + row
                    transpose_square(deltas, source, TILE, deltas, destination, stride)
            _multiply(
                (1 + inputs, outputs, TILE),
                activations, (layer[INPUT_BLOCK], TILE, 1),
                deltas, (transposed, stride),
                gradient, (layer[TABLE], stride),
                accumulate,
            )  # fmt: skip

        if level > 0 or to_inputs:
            # input deltas[inputs, steps] = table[inputs, outputs] @ deltas[outputs, steps],
            # without the table's row of biases.
            _multiply(
                (inputs, TILE, outputs),
                weights, (layer[TABLE] + stride, stride, 1),
                deltas, (first_output, TILE),
                deltas, (first_input, TILE),
                FALSE,
            )  # fmt: skip

        if level > 0:
            input_deltas = deltas[first_input : first_input + inputs * TILE]
            _activation_backward(input_deltas, activations[first_input:], is_tanh)
