"""Many updates of DQN in one call, on any number of threads.

This is `DQN._step` of `algorithms/off_policy/dqn.py`, differentiated by hand, and a property test
holds the two equal. An update has two phases: the gradient of each slab, and then one job for
Adam's step and the target network. `layout.py` explains the scratch buffers.
"""

from typing import NamedTuple

import numba
from numpy import float32, ndarray

from rllib_lite.kernels.adam import ADAM_SETTINGS_TYPE, AdamSettings
from rllib_lite.kernels.compiling import FALSE, Floats, Masks, entry, inner
from rllib_lite.kernels.dense import backward, clear_output_deltas, load_tile
from rllib_lite.kernels.heads import mask_logits
from rllib_lite.kernels.layout import TILE
from rllib_lite.kernels.off_policy import (
    NETWORK_TYPE,
    ROWS_TYPE,
    NetworkArrays,
    ReplayRows,
    forward_member,
    slab_bounds,
    step_part,
)
from rllib_lite.kernels.scheduling import finish_job, next_job

METRICS = ("loss", "value")
"""The names of the entries of `ReplayRows.sums`."""
_LOSS, _VALUE = range(len(METRICS))


class Scratch(NamedTuple):
    """The scratch buffers of one thread."""

    activations: ndarray
    deltas: ndarray
    floats: ndarray
    """LINE floats."""


@inner
def _slab_gradient(
    network: NetworkArrays,
    rows: ReplayRows,
    next_masks: ndarray,
    huber_delta: float,
    update: int,
    slab: int,
    scratch: Scratch,
) -> None:
    """Compute the gradient of the Huber loss, and the metrics, on one slab of the minibatch."""
    begin, end, size = slab_bounds(rows, update, slab)
    activations = scratch.activations
    deltas = scratch.deltas
    next_actions = scratch.floats
    targets = scratch.floats  # A step's target replaces its next action.
    layers = network.layers[0]
    gradient = network.gradients[slab]
    sums = rows.sums[update, slab]
    options = rows.actions.shape[1]
    error_limit = float32(huber_delta)

    for first in range(begin, end, TILE):
        count = min(end - first, TILE)

        # Double Q-learning: the online network chooses the next action.
        load_tile(activations, rows.next_obs, first, count)
        out = forward_member(network, 0, network.weights, activations)
        for column in range(count):
            first_q = out + column
            mask_logits(activations, first_q, next_masks, first + column)
            best = 0
            for option in range(1, options):
                if activations[first_q + option * TILE] > activations[first_q + best * TILE]:
                    best = option
            next_actions[column] = best

        # The target network values that action.
        forward_member(network, 0, network.target_weights, activations)
        for column in range(count):
            row = first + column
            next_value = activations[out + int(next_actions[column]) * TILE + column]
            targets[column] = rows.reward[row] + rows.discount[row] * next_value

        # The Huber loss's derivative by the value of the action taken is the clipped TD error.
        load_tile(activations, rows.obs, first, count)
        forward_member(network, 0, network.weights, activations)
        clear_output_deltas(layers, activations, deltas)
        for column in range(count):
            for option in range(options):
                if rows.actions[first + column, option]:
                    position = out + option * TILE + column
                    value = activations[position]
                    error = value - targets[column]
                    clipped_error = min(max(error, -error_limit), error_limit)
                    deltas[position] = clipped_error / size
                    sums[_LOSS] += clipped_error * (error - clipped_error / 2) / size
                    sums[_VALUE] += value / size
        backward(
            layers, network.weights, activations, deltas, gradient, network.is_tanh,
            accumulate=first > begin, to_inputs=FALSE,
        )  # fmt: skip


@entry(
    NETWORK_TYPE, ROWS_TYPE, Masks, ADAM_SETTINGS_TYPE, numba.float64, numba.float64, numba.int64,
    numba.types.NamedUniTuple(Floats, 3, Scratch),
)  # fmt: skip
def updates(
    network: NetworkArrays,
    rows: ReplayRows,
    next_masks: ndarray,
    settings: AdamSettings,
    max_norm: float,
    huber_delta: float,
    target_every: int,
    scratch: Scratch,
) -> None:
    """Make an update for each minibatch of `rows`.

    Any number of threads may call this at once, each with its own `scratch` and otherwise the same
    arguments. Every call returns only when all the work is done.

    Args:
        next_masks: The legal actions at each `next_obs`. Has no columns if all are legal.
        max_norm: The gradient is clipped to this norm, which may be infinite.
        huber_delta: The error at which the loss turns linear. Infinity gives half the square.
        target_every: The weights are copied to the target network after every so many updates.
    """
    jobs_per_phase = (len(network.gradients), 1)
    while True:
        update, phase, job = next_job(rows.counters, jobs_per_phase, len(rows.sums))
        if update < 0:
            return
        if phase == 0:
            _slab_gradient(network, rows, next_masks, huber_delta, update, job, scratch)
        else:
            is_copy_due = (network.steps_before + update + 1) % target_every == 0
            tau = 1.0 if is_copy_due else 0.0
            step_part(network, job, 1, settings, update, max_norm, tau, scratch.floats)
        finish_job(rows.counters)
