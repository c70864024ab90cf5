"""Many updates of PPO in one call: gradients, clipping and Adam, on any number of threads.

An update has three phases, each cut into fixed jobs: a network's gradient on a slab of the
minibatch, the sum of the slabs over a chunk of the weights, and Adam on such a chunk.
"""

import math
from typing import NamedTuple

import numba
from numpy import ndarray

from rllib_lite.kernels import ppo
from rllib_lite.kernels.adam import adam, squared_norm
from rllib_lite.kernels.compiling import NO, WHOLE_TILE, Doubles, Floats, Ints, Table, entry, inner
from rllib_lite.kernels.dense import backward, clear_outputs, forward, load
from rllib_lite.kernels.layout import LINE, TILE
from rllib_lite.kernels.ppo import Coefficients
from rllib_lite.kernels.scheduling import HALTED, finish, next_job
from rllib_lite.kernels.vectors import count_up

CHUNK = 64 * LINE
LOSS, NORM, STEPPED = range(ppo.TERMS, ppo.TERMS + 3)
"""What an update's line of the history has after the terms."""


class Networks(NamedTuple):
    layers: ndarray
    is_tanh: bool
    starts: ndarray
    weights: ndarray
    mean: ndarray
    square: ndarray
    gradients: ndarray
    """One for each slab."""
    sums: ndarray
    """The terms of each job of the first phase."""
    norms: ndarray
    """The squared norm of each chunk's gradient."""


class Updates(NamedTuple):
    features: ndarray
    masks: ndarray
    columns: ndarray
    steps: ndarray
    """Of all minibatches, one after another, as rows of `masks` and `columns`."""
    rows: ndarray
    """The same as rows of `features`."""
    ends: ndarray
    """Where in those two each minibatch begins and ends."""
    scales: ndarray
    history: ndarray
    counters: ndarray


class Rules(NamedTuple):
    rate: float
    beta1: float
    beta2: float
    epsilon: float
    steps_before: float
    max_norm: float
    max_kl: float
    first_judged: float
    """The first of these updates that `max_kl` can refuse."""


@inner
def _gradient(
    net: Networks,
    work: Updates,
    loss: Coefficients,
    update: int,
    job: int,
    values: ndarray,
    errors: ndarray,
    probs: ndarray,
) -> None:
    slab, network = divmod(job, len(net.layers))
    layers, gradient, sums = net.layers[network], net.gradients[slab], net.sums[job]
    begin, end = work.ends[update], work.ends[update + 1]
    tiles, slabs = (end - begin + TILE - 1) // TILE, len(net.gradients)
    first, loose = (
        slab * tiles // slabs,
        0 if len(net.starts) else work.columns.shape[1] - ppo.ACTION,
    )
    for term in range(ppo.TERMS):
        sums[term] = 0
    for part in range(0 if network else loose):
        gradient[part] = 0
    for tile in range(first, (slab + 1) * tiles // slabs):
        start = begin + tile * TILE
        steps = work.steps[start : min(start + TILE, end)]
        for column in range(TILE):  # Spare columns repeat the last step, and get no error.
            load(values, work.features, work.rows[min(start + column, end - 1)], column)
        out = forward(layers, net.weights, values, WHOLE_TILE, net.is_tanh)
        clear_outputs(layers, values, errors)
        given = values, errors, out, work.columns, steps, work.scales[update], loss, sums
        if network:
            ppo.critic_errors(*given)
        else:
            ppo.actor_errors(*given, net.starts, work.masks, net.weights[:loose], gradient, probs)
        backward(layers, net.weights, values, errors, gradient, net.is_tanh, tile > first, NO)


@inner
def _add_up(net: Networks, chunk: int, squares: ndarray) -> None:
    total = net.gradients[0][chunk * CHUNK : (chunk + 1) * CHUNK]
    for slab in range(1, len(net.gradients)):
        part = net.gradients[slab][chunk * CHUNK :]
        for at in range(len(total)):
            total[at] += part[at]
    net.norms[chunk] = squared_norm(total, squares)


@inner
def _step(
    net: Networks,
    work: Updates,
    loss: Coefficients,
    rules: Rules,
    update: int,
    chunk: int,
    line: ndarray,
) -> None:
    """Every chunk comes to the same verdict, and the first records it."""
    line = line if chunk else work.history[update]
    norm = 0.0
    for own in range(len(net.norms)):
        norm += net.norms[own]
    for term in range(ppo.TERMS):
        line[term] = 0
        for job in range(len(net.sums)):
            line[term] += net.sums[job, term]
    line[NORM] = norm = math.sqrt(norm)
    line[LOSS] = line[ppo.POLICY_LOSS] + loss.value_coef * line[ppo.VALUE_LOSS]
    line[LOSS] -= loss.entropy_coef * line[ppo.ENTROPY]
    has_strayed = update >= rules.first_judged and line[ppo.KL] > rules.max_kl
    if has_strayed or not math.isfinite(line[LOSS] + norm):
        count_up(work.counters, HALTED)
        return
    line[STEPPED], count, at = 1, rules.steps_before + update + 1, chunk * CHUNK
    vectors = net.weights[at : at + CHUNK], net.gradients[0][at:], net.mean[at:], net.square[at:]
    scale = rules.max_norm / norm if norm > rules.max_norm else 1.0
    adam(*vectors, (rules.rate, rules.beta1, rules.beta2, rules.epsilon), count, scale)


_LAYERS, _FLAGS, _SUMS = numba.int64[:, :, ::1], numba.boolean[:, ::1], numba.float64[:, ::1]


@entry(
    numba.types.NamedTuple(
        (_LAYERS, numba.boolean, Ints, Floats, Floats, Floats, Table, _SUMS, Doubles), Networks
    ),
    numba.types.NamedTuple((Table, _FLAGS, Table, Ints, Ints, Ints, Doubles, _SUMS, Ints), Updates),
    numba.types.NamedUniTuple(numba.float64, len(Coefficients._fields), Coefficients),
    numba.types.NamedUniTuple(numba.float64, len(Rules._fields), Rules),
    Floats, Floats, Floats, Doubles,
)  # fmt: skip
def descend(
    net: Networks,
    work: Updates,
    loss: Coefficients,
    rules: Rules,
    values: ndarray,
    errors: ndarray,
    floats: ndarray,
    line: ndarray,
) -> None:
    """Returns once all is done. Each thread brings its own last four, as room to work in."""
    phases = len(net.sums), len(net.norms), len(net.norms)
    while True:
        update, phase, job = next_job(work.counters, phases, len(work.scales))
        if update < 0:
            return
        if phase == 0:
            _gradient(net, work, loss, update, job, values, errors, floats)
        elif phase == 1:
            _add_up(net, job, floats)
        else:
            _step(net, work, loss, rules, update, job, line)
        finish(work.counters)


@entry(numba.int64[:, ::1], Floats, Floats, numba.boolean, Table, Floats)
def first_outputs(
    layers: ndarray,
    weights: ndarray,
    values: ndarray,
    is_tanh: bool,
    features: ndarray,
    found: ndarray,
) -> None:
    """Fill `found` with a critic's value of each row."""
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(values, features, first + column, column)
        out = forward(layers, weights, values, count, is_tanh)
        for column in range(count):
            found[first + column] = values[out + column]
