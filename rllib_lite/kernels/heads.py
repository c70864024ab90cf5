"""From one step's outputs to its distribution. They lie TILE apart, from position `at` on.

`starts` says where each choice's options begin, and ends with their number. It is empty for a Box,
whose log standard deviations are the first of the weights.
"""

import math

from numpy import float32, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.layout import TILE

ILLEGAL = float32(-1e9)
HALF_LOG_2PI = float32(0.5 * math.log(2 * math.pi))


@inner
def softmax(values: ndarray, at: int, count: int, probs: ndarray) -> float32:
    """Make `count` logits log-probabilities, fill `probs`, and return the entropy."""
    most, total, entropy = values[at], float32(0), float32(0)
    for option in range(1, count):
        most = max(most, values[at + option * TILE])
    for option in range(count):
        probs[option] = math.exp(values[at + option * TILE] - most)
        total += probs[option]
    log_total = float32(math.log(total))
    for option in range(count):
        values[at + option * TILE] = values[at + option * TILE] - most - log_total
        probs[option] /= total
        entropy -= probs[option] * values[at + option * TILE]
    return entropy


@inner
def rule_out(values: ndarray, at: int, masks: ndarray, step: int) -> None:
    """`masks` has no columns if the policy has no mask."""
    for option in range(masks.shape[1]):
        if not masks[step, option]:
            values[at + option * TILE] = ILLEGAL
