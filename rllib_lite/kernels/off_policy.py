"""What the kernels of SAC and DQN share: their arguments, and the optimiser's step.

A minibatch is cut into slabs of whole tiles. Each slab has a gradient of its own, so threads can
compute them side by side. The step then adds them up in a fixed order.
"""

import math
from typing import NamedTuple

import numba
from numpy import float32, ndarray

from rllib_lite.kernels.adam import AdamSettings, adam, clipping_scale, squared_norm
from rllib_lite.kernels.compiling import (
    WHOLE_TILE,
    FloatMatrix,
    Floats,
    Ints,
    LayersOfNetworks,
    inner,
)
from rllib_lite.kernels.dense import forward
from rllib_lite.kernels.layout import LINE, TILE


class NetworkArrays(NamedTuple):
    """A network, or an ensemble such as twin critics, with its optimiser's state."""

    layers: ndarray
    """`WeightLayout.layers`, with an entry for each member of the ensemble."""
    is_tanh: bool
    weights: ndarray
    target_weights: ndarray
    """The weights of the target network. Empty if there is none."""
    means: ndarray
    """Adam's first moments."""
    squares: ndarray
    """Adam's second moments."""
    gradients: ndarray
    """A gradient for each slab."""
    steps_before: int
    """How many steps Adam took before this call."""


class ReplayRows(NamedTuple):
    """The transitions of several minibatches of equal size, one after another."""

    obs: ndarray
    next_obs: ndarray
    actions: ndarray
    """The actions as critics take them: from -1 to 1, or one-hot."""
    reward: ndarray
    discount: ndarray
    sums: ndarray
    """Zeros that get each slab's part of each metric, [updates, slabs, metrics]."""
    counters: ndarray
    """The counters of `scheduling.py`."""


NETWORK_TYPE = numba.types.NamedTuple(
    (LayersOfNetworks, numba.boolean, Floats, Floats, Floats, Floats, FloatMatrix, numba.int64),
    NetworkArrays,
)
ROWS_TYPE = numba.types.NamedTuple(
    (FloatMatrix, FloatMatrix, FloatMatrix, Floats, Floats, numba.float64[:, :, ::1], Ints),
    ReplayRows,
)


@inner
def slab_bounds(rows: ReplayRows, update: int, slab: int) -> tuple[int, int, int]:
    """The row at which a slab begins, that at which it ends, and the size of its minibatch."""
    size = len(rows.obs) // len(rows.sums)
    slabs = rows.sums.shape[1]
    tiles = (size + TILE - 1) // TILE
    begin = slab * tiles // slabs * TILE
    end = min((slab + 1) * tiles // slabs * TILE, size)
    return update * size + begin, update * size + end, size


@inner
def forward_member(
    network: NetworkArrays, member: int, weights: ndarray, activations: ndarray
) -> int:
    """Run one member of `network` on a whole tile, with its own or its target's `weights`.

    Returns where the outputs start in `activations`.
    """
    return forward(network.layers[member], weights, activations, WHOLE_TILE, network.is_tanh)


@inner
def step_part(
    network: NetworkArrays,
    part: int,
    parts: int,
    settings: AdamSettings,
    update: int,
    max_norm: float,
    tau: float,
    scratch: ndarray,
) -> None:
    """Add up the slabs' gradients, take Adam's step and move the target, on a part of the weights.

    Args:
        part: Which of `parts` nearly equal ranges of the weight vector to work on.
        update: The number of the update within this call.
        max_norm: The part's gradient is clipped to this norm, so clipping needs `parts` to be 1.
        tau: The target goes this share of the way to the new weights.
        scratch: A buffer of LINE floats.
    """
    lines = len(network.weights) // LINE
    begin = part * lines // parts * LINE
    end = (part + 1) * lines // parts * LINE
    weights = network.weights[begin:end]

    gradient = network.gradients[0][begin:end]
    for slab in range(1, len(network.gradients)):
        slab_gradient = network.gradients[slab][begin:]
        for i in range(len(gradient)):
            gradient[i] += slab_gradient[i]

    norm = math.sqrt(squared_norm(gradient, scratch)) if max_norm < math.inf else 0.0
    step_number = float(network.steps_before + update + 1)
    means = network.means[begin:]
    squares = network.squares[begin:]
    adam(weights, gradient, means, squares, settings, step_number, clipping_scale(norm, max_norm))

    if tau:
        target = network.target_weights[begin:end]
        new_share = float32(tau)
        old_share = float32(1 - tau)
        for i in range(len(target)):
            target[i] = old_share * target[i] + new_share * weights[i]
