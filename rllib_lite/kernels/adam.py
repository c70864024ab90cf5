"""Gradient clipping and a step of Adam (Kingma and Ba, 2015), on flat arrays.

All the update kernels end in these. They compute what `algorithms/optimizer.py` does with torch.
"""

import math
from typing import NamedTuple

import numba
from numpy import float32, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.layout import LINE

_SMALLEST_MOMENT = float32(1e-30)
"""A moment below this is stored as zero, since arithmetic on subnormal numbers is slow."""


class AdamSettings(NamedTuple):
    """Adam's hyperparameters. Numba needs each to be a float, and not an int."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float


ADAM_SETTINGS_TYPE = numba.types.NamedUniTuple(numba.float64, 4, AdamSettings)


@inner
def squared_norm(gradient: ndarray, partial_sums: ndarray) -> float:
    """The sum of the squares of `gradient`, whose length is a multiple of LINE.

    `partial_sums` is a scratch buffer of LINE floats. Keeping so many sums side by side lets the
    loop be vectorised in an order that is the same on every CPU.
    """
    for i in range(LINE):
        partial_sums[i] = 0
    for start in range(0, len(gradient), LINE):
        line = gradient[start:]
        for i in range(LINE):
            partial_sums[i] += line[i] * line[i]
    total = 0.0
    for i in range(LINE):
        total += partial_sums[i]
    return total


@inner
def clipping_scale(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of this `norm` down to `max_norm`, or 1 if it is below."""
    return max_norm / norm if norm > max_norm else 1.0


@inner
def adam(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    settings: AdamSettings,
    step_number: float,
    gradient_scale: float,
) -> None:
    """Take one step of Adam on `weights`. The other arrays may be longer than that.

    Args:
        means: The first moments, which are updated.
        squares: The second moments, which are updated.
        step_number: Counts from 1, for the bias correction.
        gradient_scale: The gradient is multiplied by this first, to clip it.
    """
    step_size = float32(settings.learning_rate / (1 - settings.beta1**step_number))
    square_correction = float32(1 / math.sqrt(1 - settings.beta2**step_number))
    mean_rate = float32(1 - settings.beta1)
    square_rate = float32(1 - settings.beta2)
    epsilon = float32(settings.epsilon)
    scale = float32(gradient_scale)
    for i in range(len(weights)):
        grad = scale * gradient[i]
        mean = means[i] + mean_rate * (grad - means[i])
        square = squares[i] + square_rate * (grad * grad - squares[i])
        means[i] = mean if abs(mean) > _SMALLEST_MOMENT else float32(0)
        squares[i] = square if square > _SMALLEST_MOMENT else float32(0)
        weights[i] -= step_size * mean / (math.sqrt(square) * square_correction + epsilon)
