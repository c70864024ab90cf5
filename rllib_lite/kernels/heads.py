"""The parts of the action distributions that several kernels share: softmax and action masks.

They work in place on one step's column of the activations. Its logits start at the position
`first_logit`, and lie TILE apart.
"""

import math

from numpy import float32, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.layout import TILE

ILLEGAL_LOGIT = float32(-1e9)
"""The logit of a masked action. It is finite, since 0 times infinity would spoil the entropy."""
HALF_LOG_2PI = float32(0.5 * math.log(2 * math.pi))
"""The constant in a Gaussian's log-density."""


@inner
def softmax(activations: ndarray, first_logit: int, count: int, probs: ndarray) -> float32:
    """Turn `count` logits into log-probabilities, fill `probs`, and return the entropy."""
    largest = activations[first_logit]
    for option in range(1, count):
        largest = max(largest, activations[first_logit + option * TILE])

    total = float32(0)
    for option in range(count):
        probs[option] = math.exp(activations[first_logit + option * TILE] - largest)
        total += probs[option]
    log_total = float32(math.log(total))

    entropy = float32(0)
    for option in range(count):
        position = first_logit + option * TILE
        activations[position] = activations[position] - largest - log_total
        probs[option] /= total
        entropy -= probs[option] * activations[position]
    return entropy


@inner
def mask_logits(activations: ndarray, first_logit: int, masks: ndarray, step: int) -> None:
    """Rule out the actions that are false in `masks[step]`.

    If the policy has no action mask, `masks` has no columns and nothing changes.
    """
    for option in range(masks.shape[1]):
        if not masks[step, option]:
            activations[first_logit + option * TILE] = ILLEGAL_LOGIT
