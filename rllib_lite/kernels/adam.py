"""A gradient's norm, and a step of Adam (Kingma and Ba, 2015), on flat arrays."""

import math

from numpy import float32, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.layout import LINE

_NOTHING = float32(1e-30)
"""A moment below this is zero, since smaller numbers are slow."""


@inner
def squared_norm(gradient: ndarray, squares: ndarray) -> float:
    """Of whole lines. `squares` is room for one."""
    for at in range(LINE):
        squares[at] = 0
    for start in range(0, len(gradient), LINE):
        line = gradient[start:]
        for at in range(LINE):
            squares[at] += line[at] * line[at]
    total = 0.0
    for at in range(LINE):
        total += squares[at]
    return total


@inner
def adam(
    weights: ndarray,
    gradient: ndarray,
    means: ndarray,
    squares: ndarray,
    rules: tuple[float, float, float, float],
    count: float,
    scale: float,
) -> None:
    """Step number `count`, on `scale` times the gradient. `rules` are rate, betas and epsilon."""
    rate, clip, epsilon = (
        float32(rules[0] / (1 - rules[1] ** count)),
        float32(scale),
        float32(rules[3]),
    )
    unbias = float32(1 / math.sqrt(1 - rules[2] ** count))
    forget1, forget2 = float32(1 - rules[1]), float32(1 - rules[2])
    for at in range(len(weights)):
        slope = clip * gradient[at]
        mean = means[at] + forget1 * (slope - means[at])
        square = squares[at] + forget2 * (slope * slope - squares[at])
        means[at] = mean if abs(mean) > _NOTHING else float32(0)
        squares[at] = square if square > _NOTHING else float32(0)
        weights[at] -= rate * mean / (math.sqrt(square) * unbias + epsilon)
