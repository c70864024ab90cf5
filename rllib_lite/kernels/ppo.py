"""PPO's loss and its derivatives by the networks' outputs, for one tile of steps.

This is `ClippedLoss` of `algorithms/ppo.py`, differentiated by hand, and a property test holds the
two equal. `descent.py` calls it between the forward and the backward pass.

Both functions take these arguments:
    activations, deltas: The tile's scratch buffers, which `layout.py` explains.
    out: Where the network's outputs start in those two.
    columns: A row for each step of the batch, with the columns LOG_PROB to ACTION.
    steps: The row of `columns` for each step of the tile.
    weight_scale: 1 over the minibatch's total weight.
    sums: The weighted terms of the loss are added to this, at POLICY_LOSS to CLIPPED.
"""

import math
from typing import NamedTuple

from numpy import float32, float64, ndarray

from rllib_lite.kernels.compiling import inner
from rllib_lite.kernels.heads import HALF_LOG_2PI, mask_logits, softmax
from rllib_lite.kernels.layout import TILE

# Positions in `sums`, and their number.
POLICY_LOSS, VALUE_LOSS, ENTROPY, KL, CLIPPED = range(5)
TERMS = 5

# Positions in a row of `columns`. The action takes a column for each of its dimensions, from ACTION
# on. A discrete action counts from 0, and a continuous one is in the units of the actor's outputs.
LOG_PROB, ADVANTAGE, TARGET, WEIGHT, ACTION = range(5)


class Coefficients(NamedTuple):
    """The fields of `ClippedLoss`."""

    clip_low: float
    clip_high: float
    value_coef: float
    entropy_coef: float


@inner
def critic_deltas(
    activations: ndarray,
    deltas: ndarray,
    out: int,
    columns: ndarray,
    steps: ndarray,
    weight_scale: float,
    loss: Coefficients,
    sums: ndarray,
) -> None:
    """Differentiate `value_coef * (value - target)²` by the critic's outputs."""
    for column in range(len(steps)):
        weight = weight_scale * columns[steps[column], WEIGHT]
        error = activations[out + column] - columns[steps[column], TARGET]
        deltas[out + column] = 2 * loss.value_coef * weight * error
        sums[VALUE_LOSS] += weight * error * error


@inner
def actor_deltas(
    activations: ndarray,
    deltas: ndarray,
    out: int,
    columns: ndarray,
    steps: ndarray,
    weight_scale: float,
    loss: Coefficients,
    sums: ndarray,
    starts: ndarray,
    masks: ndarray,
    log_std: ndarray,
    log_std_gradient: ndarray,
    scratch: ndarray,
) -> None:
    """Differentiate the clipped surrogate and the entropy bonus by the actor's outputs.

    The outputs in `activations` are overwritten.

    Args:
        starts: Where the logits of each dimension of a discrete action start among the outputs,
            followed by their total number. Empty for a Gaussian.
        masks: The legal actions of each step of the batch. Has no columns if all are legal.
        log_std: A Gaussian's log standard deviations. Empty for a discrete action.
        log_std_gradient: The derivatives by `log_std` are added to its first entries.
        scratch: Holds a step's probabilities, or a Gaussian's inverse standard deviations.
    """
    is_discrete = len(starts) > 0
    dims = columns.shape[1] - ACTION
    for dim in range(len(log_std)):
        scratch[dim] = math.exp(-log_std[dim])

    for column in range(len(steps)):
        step = steps[column]
        first_output = out + column
        weight = weight_scale * columns[step, WEIGHT]
        entropy_weight = loss.entropy_coef * weight

        # The action's log-probability, and the entropy. Output k is at first_output + k * TILE.
        mask_logits(activations, first_output, masks, step)
        log_prob = float32(0)
        entropy = float32(0)
        for dim in range(dims):
            if is_discrete:
                first_logit = first_output + starts[dim] * TILE
                options = starts[dim + 1] - starts[dim]
                # This also replaces the logits with log-probabilities.
                dim_entropy = softmax(activations, first_logit, options, scratch[starts[dim] :])
                entropy += dim_entropy
                log_prob += activations[first_logit + int(columns[step, ACTION + dim]) * TILE]
                # The deltas start as those of the bonus: d(-entropy)/d(logit) = p (log p + entropy)
                for option in range(options):
                    position = first_logit + option * TILE
                    prob = scratch[starts[dim] + option]
                    deltas[position] = entropy_weight * prob * (activations[position] + dim_entropy)
            else:
                position = first_output + dim * TILE
                z = (columns[step, ACTION + dim] - activations[position]) * scratch[dim]
                log_prob -= float32(0.5) * z * z + log_std[dim] + HALF_LOG_2PI
                entropy += float32(0.5) + log_std[dim] + HALF_LOG_2PI
                activations[position] = z  # (action - mean) / std replaces the mean.

        # The surrogate is -min(ratio A, clipped A). Where the clipped term is the smaller, it has
        # no gradient. Elsewhere its derivative by the log-probability is -ratio A.
        log_ratio = float64(log_prob - columns[step, LOG_PROB])
        ratio = math.exp(log_ratio)
        advantage = columns[step, ADVANTAGE]
        clipped = min(max(ratio, 1 - loss.clip_low), 1 + loss.clip_high)
        if clipped * advantage < ratio * advantage:
            log_prob_delta = 0.0
            sums[POLICY_LOSS] -= weight * clipped * advantage
        else:
            log_prob_delta = -weight * ratio * advantage
            sums[POLICY_LOSS] -= weight * ratio * advantage
        sums[ENTROPY] += weight * entropy
        sums[KL] += weight * (ratio - 1 - log_ratio)
        sums[CLIPPED] += weight if clipped != ratio else 0.0

        # The chain rule, from the log-probability to the outputs.
        for dim in range(dims):
            if is_discrete:
                # d(log_prob)/d(logit) = one_hot(action) - p
                taken = starts[dim] + int(columns[step, ACTION + dim])
                for option in range(starts[dim], starts[dim + 1]):
                    slope = (option == taken) - scratch[option]
                    deltas[first_output + option * TILE] += log_prob_delta * slope
            else:
                # d(log_prob)/d(mean) = z / std
                # d(log_prob)/d(log_std) = z² - 1, and d(entropy)/d(log_std) = 1
                position = first_output + dim * TILE
                z = activations[position]
                deltas[position] = log_prob_delta * z * scratch[dim]
                log_std_gradient[dim] += log_prob_delta * (z * z - 1) - entropy_weight
