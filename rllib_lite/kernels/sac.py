"""Many updates of SAC in one call: `SAC._step` by hand. A property test holds the two equal."""

import math
from typing import NamedTuple

import numba
from numpy import float64, ndarray

from rllib_lite.kernels.adam import adam
from rllib_lite.kernels.compiling import NO, Floats, Table, entry, inner
from rllib_lite.kernels.dense import backward, clear_outputs, load_tile
from rllib_lite.kernels.heads import HALF_LOG_2PI
from rllib_lite.kernels.layout import TILE
from rllib_lite.kernels.scheduling import finish, next_job
from rllib_lite.kernels.stored import ADAM, DRAWN, NET, Drawn, Net, descend, outputs, rows_of

TERMS = ("critic_loss", "actor_loss", "value", "entropy", "temperature")
_LEAST, _MOST = -20.0, 2.0
"""Of the logarithm of a spread."""
_PARTS = 2


class Rooms(NamedTuple):
    """Each thread has its own."""

    actor: ndarray
    actor_errors: ndarray
    critics: ndarray
    """One for each."""
    critic_errors: ndarray
    log_probs: ndarray
    spare: ndarray


@inner
def _sample(actor: Net, obs: ndarray, noise: ndarray, first: int, count: int, rooms: Rooms) -> int:
    """Give both critics `obs` and an action on it. Returns where the actor's outputs lie."""
    for values in (rooms.actor, rooms.critics[0], rooms.critics[1]):
        load_tile(values, obs, first, count)
    out, entries = outputs(actor, 0, actor.weights, rooms.actor), noise.shape[1]
    for column in range(count):
        log_prob = 0.0
        for at in range(entries):
            log_std = min(max(rooms.actor[out + (entries + at) * TILE + column], _LEAST), _MOST)
            drawn = float64(noise[first + column, at])
            before = rooms.actor[out + at * TILE + column] + drawn * math.exp(log_std)
            log_slope = 2 * (math.log(2) - abs(before) - math.log1p(math.exp(-2 * abs(before))))
            log_prob -= 0.5 * drawn * drawn + log_std + HALF_LOG_2PI + log_slope
            place = (1 + obs.shape[1] + at) * TILE + column
            rooms.critics[0, place] = rooms.critics[1, place] = math.tanh(before)
        rooms.log_probs[column] = log_prob
    return out


@inner
def _critics_gradient(
    actor: Net,
    critics: Net,
    drawn: Drawn,
    noise: ndarray,
    heat: float,
    job: tuple[int, int],
    rooms: Rooms,
) -> None:
    (begin, end, size), sums = rows_of(drawn, *job), drawn.sums[job]
    values, errors, targets = rooms.critics[0], rooms.critic_errors, rooms.spare
    for first in range(begin, end, TILE):
        count, out = min(end - first, TILE), 0
        _sample(actor, drawn.next_obs, noise, first, count, rooms)
        for member in range(2):
            out = outputs(critics, member, critics.target, rooms.critics[member])
        for column in range(count):
            later = min(values[out + column], rooms.critics[1, out + column])
            later -= heat * rooms.log_probs[column]
            targets[column] = drawn.reward[first + column] + drawn.discount[first + column] * later

        load_tile(values, drawn.obs, first, count)
        load_tile(values[drawn.obs.shape[1] * TILE :], drawn.units, first, count)
        for member in range(2):
            layers, gradient = critics.layers[member], critics.gradients[job[1]]
            outputs(critics, member, critics.weights, values)
            clear_outputs(layers, values, errors)
            for column in range(count):
                miss = values[out + column] - targets[column]
                errors[out + column] = miss / size
                sums[0] += miss * miss / (2 * size)
            backward(layers, critics.weights, values, errors, gradient, NO, first > begin, NO)


@inner
def _actor_gradient(
    actor: Net,
    critics: Net,
    drawn: Drawn,
    noise: ndarray,
    heat: float,
    job: tuple[int, int],
    rooms: Rooms,
) -> None:
    (begin, end, size), sums, entries = rows_of(drawn, *job), drawn.sums[job], noise.shape[1]
    errors, actions = rooms.actor_errors, (1 + drawn.obs.shape[1]) * TILE
    for first in range(begin, end, TILE):
        count, q = min(end - first, TILE), 0
        out = _sample(actor, drawn.obs, noise, first, count, rooms)
        for member in range(2):
            q = outputs(critics, member, critics.weights, rooms.critics[member])

        # For now, `errors` gets the derivative of the lower value by the actions.
        clear_outputs(actor.layers[0], rooms.actor, errors)
        for member in range(2):
            layers, values, theirs = (
                critics.layers[member],
                rooms.critics[member],
                rooms.critic_errors,
            )
            clear_outputs(layers, values, theirs)
            for column in range(count):
                if member == (rooms.critics[1, q + column] < rooms.critics[0, q + column]):
                    theirs[q + column] = 1
                    sums[2] += values[q + column] / size
            backward(layers, critics.weights, values, theirs, errors[:0], NO, NO, not NO)
            for at in range(entries * TILE):
                errors[out + at] += theirs[actions + at]

        for column in range(count):
            sums[3] -= rooms.log_probs[column] / size
            for at in range(entries):
                mean, spread = out + at * TILE + column, out + (entries + at) * TILE + column
                action, log_std = (
                    rooms.critics[0, actions + at * TILE + column],
                    rooms.actor[spread],
                )
                errors[mean] = (2 * heat * action - errors[mean] * (1 - action * action)) / size
                if _LEAST <= log_std <= _MOST:
                    errors[spread] = (
                        errors[mean] * noise[first + column, at] * math.exp(log_std) - heat / size
                    )
        gradient, adds = actor.gradients[job[1]], first > begin
        backward(
            actor.layers[0], actor.weights, rooms.actor, errors, gradient, actor.is_tanh, adds, NO
        )
    sums[1], sums[4] = -(sums[2] + heat * sums[3]), heat * (end - begin) / size


@entry(
    NET, NET, DRAWN, numba.float32[:, :, ::1], numba.types.UniTuple(Floats, 4), ADAM, numba.float64,
    numba.float64, numba.types.NamedTuple((Floats, Floats, Table, Floats, Floats, Floats), Rooms),
)  # fmt: skip
def updates(
    actor: Net,
    critics: Net,
    drawn: Drawn,
    noise: ndarray,
    temperature: tuple[ndarray, ndarray, ndarray, ndarray],
    rules: tuple[float, float, float, float],
    tau: float,
    target_entropy: float,
    rooms: Rooms,
) -> None:
    """Returns once all is done. `temperature` is its logarithm, a gradient and Adam's moments."""
    slabs = len(actor.gradients)
    while True:
        update, phase, job = next_job(
            drawn.counters, (slabs, _PARTS, slabs, _PARTS), len(drawn.sums)
        )
        if update < 0:
            return
        heat = math.exp(temperature[0][0])
        if phase == 0:
            _critics_gradient(actor, critics, drawn, noise[0], heat, (update, job), rooms)
        elif phase == 2:
            _actor_gradient(actor, critics, drawn, noise[1], heat, (update, job), rooms)
        else:
            net, share = (critics, tau) if phase == 1 else (actor, 0.0)
            descend(net, (job, _PARTS), rules, update, math.inf, share, rooms.spare)
        if phase == 3 and job == 0:
            entropy = 0.0
            for slab in range(slabs):
                entropy += drawn.sums[update, slab, 3]
            temperature[1][0] = entropy - target_entropy
            adam(*temperature, rules, float(actor.steps_before + update + 1), 1.0)
        finish(drawn.counters)
