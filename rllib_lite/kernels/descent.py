"""Many updates of PPO in one call: gradients, clipping and Adam, on any number of threads.

`algorithms/backends/compiled.py` calls this. A minibatch is cut into slabs of whole tiles, and the
weight vector into chunks. An update has three phases, whose jobs `scheduling.py` hands out:

1. For each slab and network, compute the gradient.
2. For each chunk, add up the slabs' gradients, and take the squared norm.
3. For each chunk, clip the gradient and take Adam's step.

The jobs do not depend on the number of threads, so neither does the result.
"""

import math
from typing import NamedTuple

import numba
from numpy import ndarray

from rllib_lite.kernels import ppo
from rllib_lite.kernels.adam import AdamSettings, adam, clipping_scale, squared_norm
from rllib_lite.kernels.compiling import (
    FALSE,
    WHOLE_TILE,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Ints,
    Layers,
    LayersOfNetworks,
    Masks,
    entry,
    inner,
)
from rllib_lite.kernels.dense import backward, clear_output_deltas, forward, load
from rllib_lite.kernels.layout import LINE, TILE
from rllib_lite.kernels.ppo import Coefficients
from rllib_lite.kernels.scheduling import finish_job, halt, next_job

CHUNK = 64 * LINE
"""The weights in one job of the second and third phase."""

# An update's record has the terms of `ppo.py`, and then these.
LOSS = ppo.TERMS
GRAD_NORM = ppo.TERMS + 1  # Before clipping.
STEPPED = ppo.TERMS + 2  # 1 if Adam's step was taken.
RECORD_SIZE = ppo.TERMS + 3


class Networks(NamedTuple):
    """The actor and, if there is one, the critic, with the state that the threads share."""

    layers: ndarray
    """`WeightLayout.layers`. The actor comes first."""
    is_tanh: bool
    starts: ndarray
    """Where the logits of each action dimension start, and their number. Empty for a Gaussian."""
    weights: ndarray
    means: ndarray
    """Adam's first moments."""
    squares: ndarray
    """Adam's second moments."""
    gradients: ndarray
    """A gradient for each slab. The second phase leaves their sum in the first."""
    sums: ndarray
    """The terms of the loss, from each job of the first phase."""
    squared_norms: ndarray
    """The squared norm of each chunk's gradient."""


class Minibatches(NamedTuple):
    """The data of all updates of one call."""

    features: ndarray
    masks: ndarray
    columns: ndarray
    """A row for each step, with the columns that `ppo.py` names."""
    steps: ndarray
    """The steps of all minibatches, one after another, as rows of `masks` and `columns`."""
    feature_rows: ndarray
    """The row of `features` for each entry of `steps`."""
    bounds: ndarray
    """Minibatch `i` is `steps[bounds[i] : bounds[i + 1]]`."""
    weight_scales: ndarray
    """1 over each minibatch's total weight."""
    records: ndarray
    """Zeros that get each update's record, [updates, RECORD_SIZE]."""
    counters: ndarray
    """The counters of `scheduling.py`."""


class Rules(NamedTuple):
    """How to step, and when to stop. Numba needs each field to be a float."""

    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    steps_before: float
    """How many steps Adam took before this call."""
    max_norm: float
    max_kl: float
    """An update whose approximate KL divergence is above this is not made, and ends the call."""
    first_kl_check: float
    """The first update of this call that `max_kl` applies to."""


class Scratch(NamedTuple):
    """The scratch buffers of one thread."""

    activations: ndarray
    deltas: ndarray
    floats: ndarray
    """At least LINE floats, and at least one for each output of the actor."""
    record: ndarray


@inner
def _slab_gradient(
    networks: Networks,
    data: Minibatches,
    loss: Coefficients,
    update: int,
    job: int,
    scratch: Scratch,
) -> None:
    """Phase 1: compute one network's gradient and terms on one slab of the minibatch."""
    slab, network = divmod(job, len(networks.layers))
    is_actor = network == 0
    layers = networks.layers[network]
    weights = networks.weights
    gradient = networks.gradients[slab]
    sums = networks.sums[job]
    activations = scratch.activations
    deltas = scratch.deltas

    begin = data.bounds[update]
    end = data.bounds[update + 1]
    weight_scale = data.weight_scales[update]
    tiles = (end - begin + TILE - 1) // TILE
    slabs = len(networks.gradients)
    first_tile = slab * tiles // slabs
    end_tile = (slab + 1) * tiles // slabs

    # A Gaussian's log standard deviations are the first weights, one for each action dimension.
    log_stds = 0 if len(networks.starts) else data.columns.shape[1] - ppo.ACTION
    for term in range(ppo.TERMS):
        sums[term] = 0
    if is_actor:
        for dim in range(log_stds):
            gradient[dim] = 0

    for tile in range(first_tile, end_tile):
        start = begin + tile * TILE
        steps = data.steps[start : min(start + TILE, end)]
        for column in range(TILE):  # Spare columns repeat the last step, and their deltas stay 0.
            row = data.feature_rows[min(start + column, end - 1)]
            load(activations, data.features, row, column)
        out = forward(layers, weights, activations, WHOLE_TILE, networks.is_tanh)
        clear_output_deltas(layers, activations, deltas)
        if is_actor:
            ppo.actor_deltas(
                activations, deltas, out, data.columns, steps, weight_scale, loss, sums,
                networks.starts, data.masks, weights[:log_stds], gradient, scratch.floats,
            )  # fmt: skip
        else:
            ppo.critic_deltas(
                activations, deltas, out, data.columns, steps, weight_scale, loss, sums
            )
        backward(
            layers, weights, activations, deltas, gradient, networks.is_tanh,
            accumulate=tile > first_tile, to_inputs=FALSE,
        )  # fmt: skip


@inner
def _add_up_slabs(networks: Networks, chunk: int, scratch: Scratch) -> None:
    """Phase 2: add one chunk of every slab's gradient to the first slab's, and take its norm."""
    total = networks.gradients[0][chunk * CHUNK : (chunk + 1) * CHUNK]
    for slab in range(1, len(networks.gradients)):
        slab_gradient = networks.gradients[slab][chunk * CHUNK :]
        for i in range(len(total)):
            total[i] += slab_gradient[i]
    networks.squared_norms[chunk] = squared_norm(total, scratch.floats)


@inner
def _step_chunk(
    networks: Networks,
    data: Minibatches,
    loss: Coefficients,
    rules: Rules,
    update: int,
    chunk: int,
    scratch: Scratch,
) -> None:
    """Phase 3: take Adam's step on one chunk, or halt if the update is not to be made."""
    # Every chunk computes the same record, and so comes to the same decision. The first keeps it.
    record = data.records[update] if chunk == 0 else scratch.record
    total_squared_norm = 0.0
    for i in range(len(networks.squared_norms)):
        total_squared_norm += networks.squared_norms[i]
    norm = math.sqrt(total_squared_norm)
    for term in range(ppo.TERMS):
        record[term] = 0
        for job in range(len(networks.sums)):
            record[term] += networks.sums[job, term]
    record[GRAD_NORM] = norm
    record[LOSS] = record[ppo.POLICY_LOSS] + loss.value_coef * record[ppo.VALUE_LOSS]
    record[LOSS] -= loss.entropy_coef * record[ppo.ENTROPY]

    exceeds_kl = update >= rules.first_kl_check and record[ppo.KL] > rules.max_kl
    if exceeds_kl or not math.isfinite(record[LOSS] + norm):
        halt(data.counters)
        return

    record[STEPPED] = 1
    start = chunk * CHUNK
    adam(
        networks.weights[start : start + CHUNK],
        networks.gradients[0][start:],
        networks.means[start:],
        networks.squares[start:],
        AdamSettings(rules.learning_rate, rules.beta1, rules.beta2, rules.epsilon),
        rules.steps_before + update + 1,
        clipping_scale(norm, rules.max_norm),
    )


_NETWORKS_TYPE = numba.types.NamedTuple(
    (LayersOfNetworks, numba.boolean, Ints, Floats, Floats, Floats, FloatMatrix, DoubleMatrix,
     Doubles),
    Networks,
)  # fmt: skip
_MINIBATCHES_TYPE = numba.types.NamedTuple(
    (FloatMatrix, Masks, FloatMatrix, Ints, Ints, Ints, Doubles, DoubleMatrix, Ints), Minibatches
)
_LOSS_TYPE = numba.types.NamedUniTuple(numba.float64, len(Coefficients._fields), Coefficients)
_RULES_TYPE = numba.types.NamedUniTuple(numba.float64, len(Rules._fields), Rules)
_SCRATCH_TYPE = numba.types.NamedTuple((Floats, Floats, Floats, Doubles), Scratch)


@entry(_NETWORKS_TYPE, _MINIBATCHES_TYPE, _LOSS_TYPE, _RULES_TYPE, _SCRATCH_TYPE)
def descend(
    networks: Networks, data: Minibatches, loss: Coefficients, rules: Rules, scratch: Scratch
) -> None:
    """Make an update for each minibatch, until one exceeds `max_kl` or is not finite.

    Any number of threads may call this at once, each with its own `scratch` and otherwise the same
    arguments. Every call returns only when all the work is done.
    """
    chunks = len(networks.squared_norms)
    jobs_per_phase = (len(networks.sums), chunks, chunks)
    while True:
        update, phase, job = next_job(data.counters, jobs_per_phase, len(data.records))
        if update < 0:
            return
        if phase == 0:
            _slab_gradient(networks, data, loss, update, job, scratch)
        elif phase == 1:
            _add_up_slabs(networks, job, scratch)
        else:
            _step_chunk(networks, data, loss, rules, update, job, scratch)
        finish_job(data.counters)


@entry(Layers, Floats, Floats, numba.boolean, FloatMatrix, Floats)
def critic_values(
    layers: ndarray,
    weights: ndarray,
    activations: ndarray,
    is_tanh: bool,
    features: ndarray,
    values: ndarray,
) -> None:
    """Fill `values` with a critic's value of each row of `features`."""
    for first in range(0, len(features), TILE):
        count = min(len(features) - first, TILE)
        for column in range(count):
            load(activations, features, first + column, column)
        out = forward(layers, weights, activations, count, is_tanh)
        for column in range(count):
            values[first + column] = activations[out + column]
