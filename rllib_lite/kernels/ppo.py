"""PPO's loss and its derivative by the networks' outputs, for one tile of steps.

It is `ClippedLoss` of `algorithms/ppo.py` by hand, and a property test holds the two equal.
"""

import math
from typing import NamedTuple

from numpy import float32, float64, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.heads import HALF_LOG_2PI, rule_out, softmax
from rllib_lite.kernels.layout import TILE

POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIPPED, TERMS = range(6)
"""The sums that a tile adds to, and their number."""
LOG_PROB, ADVANTAGE, TARGET, WEIGHT, ACTION = range(5)
"""A step's columns. An action is its options' numbers, or its entries in the outputs' units."""


class Coefficients(NamedTuple):
    clip_low: float
    clip_high: float
    value_coef: float
    entropy_coef: float


@inner
def critic_errors(
    values: ndarray,
    errors: ndarray,
    out: int,
    columns: ndarray,
    steps: ndarray,
    scale: float,
    loss: Coefficients,
    sums: ndarray,
) -> None:
    """`scale` times a step's weight is its share of the minibatch."""
    for column in range(len(steps)):
        share = scale * columns[steps[column], WEIGHT]
        miss = values[out + column] - columns[steps[column], TARGET]
        errors[out + column] = 2 * loss.value_coef * share * miss
        sums[VALUE_LOSS] += share * miss * miss


@inner
def actor_errors(
    values: ndarray,
    errors: ndarray,
    out: int,
    columns: ndarray,
    steps: ndarray,
    scale: float,
    loss: Coefficients,
    sums: ndarray,
    starts: ndarray,
    masks: ndarray,
    log_std: ndarray,
    by_log_std: ndarray,
    probs: ndarray,
) -> None:
    parts = columns.shape[1] - ACTION
    for part in range(len(log_std)):
        probs[part] = math.exp(-log_std[part])
    for column in range(len(steps)):
        step, at, log_prob, entropy = steps[column], out + column, float32(0), float32(0)
        share = scale * columns[step, WEIGHT]
        bonus = loss.entropy_coef * share

        # For now, `errors` gets the derivative by the outputs of the entropy bonus alone.
        rule_out(values, at, masks, step)
        for part in range(parts):
            if len(starts):
                own, options = at + starts[part] * TILE, starts[part + 1] - starts[part]
                spread = softmax(values, own, options, probs[starts[part] :])
                entropy += spread
                log_prob += values[own + int(columns[step, ACTION + part]) * TILE]
                for option in range(options):
                    surprise = values[own + option * TILE] + spread
                    errors[own + option * TILE] = bonus * probs[starts[part] + option] * surprise
            else:
                distance = (columns[step, ACTION + part] - values[at + part * TILE]) * probs[part]
                log_prob -= float32(0.5) * distance * distance + log_std[part] + HALF_LOG_2PI
                entropy += float32(0.5) + log_std[part] + HALF_LOG_2PI
                values[at + part * TILE] = distance

        log_ratio = float64(log_prob - columns[step, LOG_PROB])
        ratio, advantage = math.exp(log_ratio), columns[step, ADVANTAGE]
        bounded = min(max(ratio, 1 - loss.clip_low), 1 + loss.clip_high)
        is_held = bounded * advantage < ratio * advantage
        by_log_prob = 0.0 if is_held else -share * ratio * advantage
        sums[POLICY_LOSS] -= share * (bounded if is_held else ratio) * advantage
        sums[ENTROPY] += share * entropy
        sums[KL] += share * (ratio - 1 - log_ratio)
        sums[CLIPPED] += share * (bounded != ratio)

        for part in range(parts):
            if len(starts):
                taken = starts[part] + int(columns[step, ACTION + part])
                for option in range(starts[part], starts[part + 1]):
                    errors[at + option * TILE] += by_log_prob * ((option == taken) - probs[option])
            else:
                distance = values[at + part * TILE]
                errors[at + part * TILE] = by_log_prob * distance * probs[part]
                by_log_std[part] += by_log_prob * (distance * distance - 1) - bonus
