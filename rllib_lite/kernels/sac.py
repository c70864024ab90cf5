"""Many updates of SAC in one call, on any number of threads.

This is `SAC._step` of `algorithms/off_policy/sac.py`, differentiated by hand, and a property test
holds the two equal. An update has four phases: the critics' gradient on each slab, their step, the
actor's gradient on each slab, and its step along with the temperature's.

The actor's outputs are the means of all action dimensions, and then their log standard deviations.
A critic's inputs are the observation and then the action. `layout.py` explains the scratch buffers.
"""

import math
from typing import NamedTuple

import numba
from numpy import float64, ndarray

from rllib_lite.kernels.adam import ADAM_SETTINGS_TYPE, AdamSettings, adam
from rllib_lite.kernels.compiling import FALSE, TRUE, FloatMatrix, Floats, entry, inner
from rllib_lite.kernels.dense import backward, clear_output_deltas, load_tile
from rllib_lite.kernels.heads import HALF_LOG_2PI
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

METRICS = ("critic_loss", "actor_loss", "value", "entropy", "temperature")
"""The names of the entries of `ReplayRows.sums`."""
_CRITIC_LOSS, _ACTOR_LOSS, _VALUE, _ENTROPY, _TEMPERATURE = range(len(METRICS))

# The phases of an update.
_CRITICS_GRADIENT, _CRITICS_STEP, _ACTOR_GRADIENT, _ACTOR_STEP = range(4)
_STEP_JOBS = 2
"""An optimiser's step is cut into so many parts of the weights."""

# The range that the policy's log standard deviation is clamped to.
_MIN_LOG_STD = -20.0
_MAX_LOG_STD = 2.0


class Temperature(NamedTuple):
    """The logarithm of the temperature, with its gradient and Adam's moments. Each is one float."""

    log_value: ndarray
    gradient: ndarray
    mean: ndarray
    square: ndarray


class Scratch(NamedTuple):
    """The scratch buffers of one thread."""

    actor: ndarray
    """The actor's activations."""
    actor_deltas: ndarray
    critics: ndarray
    """The activations of each of the two critics."""
    critic_deltas: ndarray
    log_probs: ndarray
    """The log-probability of the sampled action of each step of a tile."""
    floats: ndarray
    """LINE floats."""


@inner
def _sample_actions(
    actor: NetworkArrays, obs: ndarray, noise: ndarray, first: int, count: int, scratch: Scratch
) -> int:
    """Sample actions for `count` rows of `obs`, from row `first` on.

    Both critics get the observations and the actions as their inputs, and `scratch.log_probs` is
    filled. Returns where the actor's outputs start in its activations.
    """
    for activations in (scratch.actor, scratch.critics[0], scratch.critics[1]):
        load_tile(activations, obs, first, count)
    out = forward_member(actor, 0, actor.weights, scratch.actor)
    dims = noise.shape[1]
    for column in range(count):
        log_prob = 0.0
        for dim in range(dims):
            mean = scratch.actor[out + dim * TILE + column]
            raw_log_std = scratch.actor[out + (dims + dim) * TILE + column]
            log_std = min(max(raw_log_std, _MIN_LOG_STD), _MAX_LOG_STD)
            z = float64(noise[first + column, dim])
            u = mean + z * math.exp(log_std)
            # The action is tanh(u). This is log(1 - tanh(u)²), in a form that holds for large u.
            log_slope = 2 * (math.log(2) - abs(u) - math.log1p(math.exp(-2 * abs(u))))
            log_prob -= 0.5 * z * z + log_std + HALF_LOG_2PI + log_slope
            action = math.tanh(u)
            position = (1 + obs.shape[1] + dim) * TILE + column
            scratch.critics[0, position] = action
            scratch.critics[1, position] = action
        scratch.log_probs[column] = log_prob
    return out


@inner
def _critics_gradient(
    actor: NetworkArrays,
    critics: NetworkArrays,
    rows: ReplayRows,
    noise: ndarray,
    temperature: float,
    update: int,
    slab: int,
    scratch: Scratch,
) -> None:
    """Compute the gradient of the critics' mean squared error on one slab of the minibatch."""
    begin, end, size = slab_bounds(rows, update, slab)
    sums = rows.sums[update, slab]
    gradient = critics.gradients[slab]
    activations = scratch.critics[0]
    deltas = scratch.critic_deltas
    targets = scratch.floats

    for first in range(begin, end, TILE):
        count = min(end - first, TILE)

        # target = reward + discount * (the lower target Q - temperature * log_prob), at next_obs
        _sample_actions(actor, rows.next_obs, noise, first, count, scratch)
        out = 0
        for member in range(2):
            out = forward_member(critics, member, critics.target_weights, scratch.critics[member])
        for column in range(count):
            row = first + column
            next_q = min(scratch.critics[0, out + column], scratch.critics[1, out + column])
            next_value = next_q - temperature * scratch.log_probs[column]
            targets[column] = rows.reward[row] + rows.discount[row] * next_value

        # The loss is the mean of 2 * size squared errors, so its derivative is error / size.
        load_tile(activations, rows.obs, first, count)
        load_tile(activations[rows.obs.shape[1] * TILE :], rows.actions, first, count)
        for member in range(2):
            layers = critics.layers[member]
            forward_member(critics, member, critics.weights, activations)
            clear_output_deltas(layers, activations, deltas)
            for column in range(count):
                error = activations[out + column] - targets[column]
                deltas[out + column] = error / size
                sums[_CRITIC_LOSS] += error * error / (2 * size)
            backward(
                layers, critics.weights, activations, deltas, gradient,
                is_tanh=FALSE, accumulate=first > begin, to_inputs=FALSE,
            )  # fmt: skip


@inner
def _actor_gradient(
    actor: NetworkArrays,
    critics: NetworkArrays,
    rows: ReplayRows,
    noise: ndarray,
    temperature: float,
    update: int,
    slab: int,
    scratch: Scratch,
) -> None:
    """Compute the gradient of `temperature * log_prob - Q` on one slab of the minibatch.

    Q is the lower of the two critics' values of an action that is sampled anew.
    """
    begin, end, size = slab_bounds(rows, update, slab)
    sums = rows.sums[update, slab]
    gradient = actor.gradients[slab]
    deltas = scratch.actor_deltas
    critic_deltas = scratch.critic_deltas
    dims = noise.shape[1]
    first_action = (1 + rows.obs.shape[1]) * TILE  # Among a critic's inputs.

    for first in range(begin, end, TILE):
        count = min(end - first, TILE)
        out = _sample_actions(actor, rows.obs, noise, first, count, scratch)
        q_out = 0
        for member in range(2):
            q_out = forward_member(critics, member, critics.weights, scratch.critics[member])

        # Backpropagate each step's Q through the critic that gave it, as far as the action.
        # dQ/d(action) is kept for now in the deltas of the actor's means.
        clear_output_deltas(actor.layers[0], scratch.actor, deltas)
        for member in range(2):
            layers = critics.layers[member]
            activations = scratch.critics[member]
            clear_output_deltas(layers, activations, critic_deltas)
            for column in range(count):
                position = q_out + column
                is_second_lower = scratch.critics[1, position] < scratch.critics[0, position]
                lower_member = 1 if is_second_lower else 0
                if member == lower_member:
                    critic_deltas[position] = 1
                    sums[_VALUE] += activations[position] / size
            no_gradient = deltas[:0]
            backward(
                layers, critics.weights, activations, critic_deltas, no_gradient,
                is_tanh=FALSE, accumulate=FALSE, to_inputs=TRUE,
            )  # fmt: skip
            for i in range(dims * TILE):
                deltas[out + i] += critic_deltas[first_action + i]

        # With u = mean + z * std and action = tanh(u), for a fixed noise z:
        #   d(loss)/d(mean)    = 2 * temperature * action - dQ/d(action) * (1 - action²)
        #   d(loss)/d(log_std) = d(loss)/d(mean) * z * std - temperature, or 0 where it is clamped
        for column in range(count):
            sums[_ENTROPY] -= scratch.log_probs[column] / size
            for dim in range(dims):
                mean_position = out + dim * TILE + column
                log_std_position = out + (dims + dim) * TILE + column
                action = scratch.critics[0, first_action + dim * TILE + column]
                log_std = scratch.actor[log_std_position]
                q_slope = deltas[mean_position] * (1 - action * action)
                deltas[mean_position] = (2 * temperature * action - q_slope) / size
                if _MIN_LOG_STD <= log_std <= _MAX_LOG_STD:
                    z = noise[first + column, dim]
                    through_u = deltas[mean_position] * z * math.exp(log_std)
                    deltas[log_std_position] = through_u - temperature / size
        backward(
            actor.layers[0], actor.weights, scratch.actor, deltas, gradient, actor.is_tanh,
            accumulate=first > begin, to_inputs=FALSE,
        )  # fmt: skip

    sums[_ACTOR_LOSS] = -(sums[_VALUE] + temperature * sums[_ENTROPY])
    sums[_TEMPERATURE] = temperature * (end - begin) / size


@inner
def _step_temperature(
    temperature: Temperature,
    slab_sums: ndarray,
    target_entropy: float,
    settings: AdamSettings,
    step_number: float,
) -> None:
    """Take Adam's step on the loss `log(temperature) * (entropy - target_entropy)`."""
    entropy = 0.0
    for slab in range(len(slab_sums)):
        entropy += slab_sums[slab, _ENTROPY]
    log_value, gradient, mean, square = temperature
    gradient[0] = entropy - target_entropy
    adam(log_value, gradient, mean, square, settings, step_number, 1.0)


@entry(
    NETWORK_TYPE, NETWORK_TYPE, ROWS_TYPE, numba.float32[:, :, ::1],
    numba.types.NamedUniTuple(Floats, 4, Temperature),
    ADAM_SETTINGS_TYPE, numba.float64, numba.float64,
    numba.types.NamedTuple((Floats, Floats, FloatMatrix, Floats, Floats, Floats), Scratch),
)  # fmt: skip
def updates(
    actor: NetworkArrays,
    critics: NetworkArrays,
    rows: ReplayRows,
    noise: ndarray,
    temperature: Temperature,
    settings: AdamSettings,
    tau: float,
    target_entropy: float,
    scratch: Scratch,
) -> None:
    """Make an update for each minibatch of `rows`.

    Any number of threads may call this at once, each with its own `scratch` and otherwise the same
    arguments. Every call returns only when all the work is done.

    Args:
        noise: Standard normal numbers for the actions at `next_obs` and at `obs`, [2, rows, dims].
        tau: In each update, the target critics go this share of the way to the critics.
    """
    slabs = len(actor.gradients)
    jobs_per_phase = (slabs, _STEP_JOBS, slabs, _STEP_JOBS)
    while True:
        update, phase, job = next_job(rows.counters, jobs_per_phase, len(rows.sums))
        if update < 0:
            return
        alpha = math.exp(temperature.log_value[0])
        if phase == _CRITICS_GRADIENT:
            _critics_gradient(actor, critics, rows, noise[0], alpha, update, job, scratch)
        elif phase == _CRITICS_STEP:
            step_part(critics, job, _STEP_JOBS, settings, update, math.inf, tau, scratch.floats)
        elif phase == _ACTOR_GRADIENT:
            _actor_gradient(actor, critics, rows, noise[1], alpha, update, job, scratch)
        elif phase == _ACTOR_STEP:
            step_part(actor, job, _STEP_JOBS, settings, update, math.inf, 0.0, scratch.floats)
            if job == 0:
                step_number = float(actor.steps_before + update + 1)
                slab_sums = rows.sums[update]
                _step_temperature(temperature, slab_sums, target_entropy, settings, step_number)
        finish_job(rows.counters)
