"""A dense network's forward pass, backward pass and optimiser step, each as a call from Python.

`algorithms/off_policy/compiled_layers.py` makes them one operation of autograd, so that the loss
round them can be any torch code. `layout.py` explains the arrays.
"""

import math

import numba
from numpy import ndarray

from rllib_lite.kernels.adam import (
    ADAM_SETTINGS_TYPE,
    AdamSettings,
    adam,
    clipping_scale,
    squared_norm,
)
from rllib_lite.kernels.compiling import TRUE, WHOLE_TILE, FloatMatrix, Floats, Layers, entry
from rllib_lite.kernels.dense import backward, clear_output_deltas, forward, load_tile
from rllib_lite.kernels.layout import OUTPUT_BLOCK, TILE


@entry(Layers, Floats, numba.boolean, FloatMatrix, FloatMatrix, FloatMatrix)
def forward_rows(
    layers: ndarray,
    weights: ndarray,
    is_tanh: bool,
    tile_activations: ndarray,
    features: ndarray,
    outputs: ndarray,
) -> None:
    """Fill each row of `outputs` with the network's outputs for that row of `features`.

    `tile_activations` needs a scratch buffer for each tile if `backward_rows` is to follow.
    Otherwise one is enough.
    """
    for first in range(0, len(features), TILE):
        activations = tile_activations[first // TILE % len(tile_activations)]
        count = min(len(features) - first, TILE)
        load_tile(activations, features, first, count)
        out = forward(layers, weights, activations, WHOLE_TILE, is_tanh)
        for column in range(count):
            for output in range(outputs.shape[1]):
                outputs[first + column, output] = activations[out + output * TILE + column]


@entry(Layers, Floats, numba.boolean, FloatMatrix, Floats, FloatMatrix, Floats, FloatMatrix)
def backward_rows(
    layers: ndarray,
    weights: ndarray,
    is_tanh: bool,
    tile_activations: ndarray,
    deltas: ndarray,
    output_grads: ndarray,
    gradient: ndarray,
    feature_grads: ndarray,
) -> None:
    """Backpropagate through the rows of an earlier `forward_rows`.

    Args:
        tile_activations: What `forward_rows` left for each tile.
        deltas: A scratch buffer.
        output_grads: The loss's derivatives by the outputs, [rows, outputs].
        gradient: The derivatives by the weights are added to this, unless it is empty.
        feature_grads: Gets the derivatives by the features, [rows, features]. May have no columns.
    """
    out = layers[-1, OUTPUT_BLOCK] + TILE
    width = feature_grads.shape[1]
    to_inputs = width > 0
    for first in range(0, len(output_grads), TILE):
        activations = tile_activations[first // TILE]
        count = min(len(output_grads) - first, TILE)
        clear_output_deltas(layers, activations, deltas)
        for column in range(count):
            for output in range(output_grads.shape[1]):
                deltas[out + output * TILE + column] = output_grads[first + column, output]
        backward(
            layers, weights, activations, deltas, gradient, is_tanh,
            accumulate=TRUE, to_inputs=to_inputs,
        )  # fmt: skip
        for column in range(count):
            for feature in range(width):
                feature_grads[first + column, feature] = deltas[(1 + feature) * TILE + column]


@entry(Floats, Floats, Floats, Floats, Floats, ADAM_SETTINGS_TYPE, numba.float64, numba.float64)
def step(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    scratch: ndarray,
    settings: AdamSettings,
    step_number: float,
    max_norm: float,
) -> None:
    """Clip the gradient to `max_norm`, take a step of Adam, and set the gradient to zero.

    `means` and `squares` are Adam's moments, and `scratch` is a buffer of LINE floats.
    """
    norm = math.sqrt(squared_norm(gradient, scratch)) if max_norm < math.inf else 0.0
    adam(weights, gradient, means, squares, settings, step_number, clipping_scale(norm, max_norm))
    for i in range(len(gradient)):
        gradient[i] = 0
