"""Many updates of DQN in one call: `DQN._step` by hand. A property test holds the two equal."""

import numba
from numpy import float32, ndarray

from rllib_lite.kernels.compiling import NO, Floats, entry, inner
from rllib_lite.kernels.dense import backward, clear_outputs, load_tile
from rllib_lite.kernels.heads import rule_out
from rllib_lite.kernels.layout import TILE
from rllib_lite.kernels.scheduling import finish, next_job
from rllib_lite.kernels.stored import ADAM, DRAWN, NET, Drawn, Net, descend, outputs, rows_of

TERMS = ("loss", "value")


@inner
def _gradient(
    net: Net,
    drawn: Drawn,
    masks: ndarray,
    huber_delta: float,
    update: int,
    slab: int,
    rooms: tuple[ndarray, ...],
) -> None:
    (begin, end, size), (values, errors, room) = rows_of(drawn, update, slab), rooms
    sums, options = drawn.sums[update, slab], drawn.units.shape[1]
    for first in range(begin, end, TILE):
        count = min(end - first, TILE)
        load_tile(values, drawn.next_obs, first, count)
        out = outputs(net, 0, net.weights, values)
        for column in range(count):  # `room` gets the policy's choice, and then the target.
            rule_out(values, out + column, masks, first + column)
            best = 0
            for option in range(1, options):
                if values[out + option * TILE + column] > values[out + best * TILE + column]:
                    best = option
            room[column] = best
        outputs(net, 0, net.target, values)
        for column in range(count):
            later = values[out + int(room[column]) * TILE + column]
            room[column] = drawn.reward[first + column] + drawn.discount[first + column] * later

        load_tile(values, drawn.obs, first, count)
        outputs(net, 0, net.weights, values)
        clear_outputs(net.layers[0], values, errors)
        for column in range(count):
            for option in range(options):
                if drawn.units[first + column, option]:
                    value = values[out + option * TILE + column]
                    slope = min(
                        max(value - room[column], float32(-huber_delta)), float32(huber_delta)
                    )
                    errors[out + option * TILE + column] = slope / size
                    sums[0] += slope * (value - room[column] - slope / 2) / size
                    sums[1] += value / size
        gradient = net.gradients[slab]
        backward(
            net.layers[0], net.weights, values, errors, gradient, net.is_tanh, first > begin, NO
        )


@entry(
    NET, DRAWN, numba.boolean[:, ::1], ADAM, numba.float64, numba.float64, numba.int64,
    numba.types.UniTuple(Floats, 3),
)  # fmt: skip
def updates(
    net: Net,
    drawn: Drawn,
    masks: ndarray,
    rules: tuple[float, float, float, float],
    max_norm: float,
    huber_delta: float,
    target_every: int,
    rooms: tuple[ndarray, ...],
) -> None:
    """Returns once all is done. Each thread brings its own `rooms`."""
    while True:
        update, phase, job = next_job(drawn.counters, (len(net.gradients), 1), len(drawn.sums))
        if update < 0:
            return
        if phase == 0:
            _gradient(net, drawn, masks, huber_delta, update, job, rooms)
        else:
            share = 0.0 if (net.steps_before + update + 1) % target_every else 1.0
            descend(net, (job, 1), rules, update, max_norm, share, rooms[2])
        finish(drawn.counters)
