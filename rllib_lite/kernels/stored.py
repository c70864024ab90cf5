"""What the off-policy updates share: their arguments, and a step on the slabs' gradients."""

import math
from typing import NamedTuple

import numba
from numpy import float32, ndarray

from rllib_lite.kernels.adam import adam, squared_norm
from rllib_lite.kernels.compiling import WHOLE_TILE, Floats, Ints, Table, inner
from rllib_lite.kernels.dense import forward
from rllib_lite.kernels.layout import LINE, TILE


class Net(NamedTuple):
    layers: ndarray
    is_tanh: bool
    weights: ndarray
    target: ndarray
    """The weights of its target network, or none."""
    means: ndarray
    squares: ndarray
    gradients: ndarray
    """One for each slab."""
    steps_before: int


class Drawn(NamedTuple):
    """The rows of several minibatches, one after another."""

    obs: ndarray
    next_obs: ndarray
    units: ndarray
    reward: ndarray
    discount: ndarray
    sums: ndarray
    """[updates, slabs, terms], for the metrics."""
    counters: ndarray


NET = numba.types.NamedTuple(
    (numba.int64[:, :, ::1], numba.boolean, Floats, Floats, Floats, Floats, Table, numba.int64), Net
)
DRAWN = numba.types.NamedTuple(
    (Table, Table, Table, Floats, Floats, numba.float64[:, :, ::1], Ints), Drawn
)
ADAM = numba.types.UniTuple(numba.float64, 4)


@inner
def rows_of(drawn: Drawn, update: int, slab: int) -> tuple[int, int, int]:
    """Where a slab begins and ends, and the size of its minibatch."""
    size, slabs = len(drawn.obs) // len(drawn.sums), drawn.sums.shape[1]
    tiles = (size + TILE - 1) // TILE
    begin, end = slab * tiles // slabs * TILE, min((slab + 1) * tiles // slabs * TILE, size)
    return update * size + begin, update * size + end, size


@inner
def outputs(net: Net, member: int, weights: ndarray, values: ndarray) -> int:
    return forward(net.layers[member], weights, values, WHOLE_TILE, net.is_tanh)


@inner
def descend(
    net: Net,
    part: tuple[int, int],
    rules: tuple[float, float, float, float],
    update: int,
    max_norm: float,
    share: float,
    room: ndarray,
) -> None:
    """Adam on one of so many parts of the weights. The target then goes `share` of the way."""
    lines = len(net.weights) // LINE
    begin, end = (part[0] * lines // part[1] * LINE), ((part[0] + 1) * lines // part[1] * LINE)
    weights, total = net.weights[begin:end], net.gradients[0][begin:end]
    for slab in range(1, len(net.gradients)):
        more = net.gradients[slab][begin:]
        for at in range(len(total)):
            total[at] += more[at]
    norm = math.sqrt(squared_norm(total, room)) if max_norm < math.inf else 0.0
    scale, count = max_norm / norm if norm > max_norm else 1.0, float(net.steps_before + update + 1)
    adam(weights, total, net.means[begin:], net.squares[begin:], rules, count, scale)
    target, taken, kept = net.target[begin:end], float32(share), float32(1 - share)
    for at in range(len(target) if share else 0):
        target[at] = kept * target[at] + taken * weights[at]
