"""Where a network's numbers lie in the flat arrays that compiled code takes. Needs no Numba.

A layer's weights are a table [1 + inputs, outputs] whose first row is the bias, padded with zeros
to whole blocks. Its inputs are [1 + inputs, TILE] with ones in the first row: a column for each
step, so that vectors run along the steps and no width needs to fill them.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

LANES, ROWS, TILE = 16, 4, 64
"""Numbers in a vector, rows in a block of a product, and steps that pass all layers at once."""
LINE = 256
"""A packed vector's length is a multiple of this."""
AT, INPUTS, OUTPUTS, STRIDE, BELOW, ABOVE = range(6)
"""A layer's entries: of its table, and where in a scratch array its inputs and outputs lie."""


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    room = np.zeros(size + LANES, np.float32)
    return room[-room.ctypes.data // 4 % LANES :][:size]


class WeightLayout:
    """Networks of equal depth that read the same inputs, and `loose` numbers that are in none."""

    def __init__(
        self, hidden: Sequence[int], inputs: int, outputs: Sequence[int], loose: int
    ) -> None:
        heights = [padded(width, LANES) + ROWS for width in (inputs, *hidden, max(outputs))]
        self._levels = (TILE * np.cumsum([0, *heights])).tolist()
        layers, at = [], padded(loose, LANES)
        for last in outputs:
            for level, (before, after) in enumerate(pairwise([inputs, *hidden, last])):
                stride = padded(after, LANES)
                stride += LANES * (stride % 128 == 0)  # Or a column falls into few cache sets.
                layers.append([at, before, after, stride, *self._levels[level : level + 2]])
                at += (padded(before, ROWS) + ROWS) * stride
        self.layers = np.array(layers).reshape(len(outputs), -1, 6)
        self.size, self._loose = padded(at, LINE), loose

    def places(self) -> np.ndarray:
        """Of the loose numbers, and then of each layer's weight [outputs, inputs] and bias."""
        found = [np.arange(self._loose)]
        for at, inputs, outputs, stride, *_ in self.layers.reshape(-1, 6).tolist():
            table = at + stride * np.arange(1 + inputs) + np.arange(outputs)[:, None]
            found += [table[:, 1:].ravel(), table[:, 0]]
        return np.concatenate(found)

    def values(self) -> np.ndarray:
        """Room for each layer's inputs."""
        room = aligned(self._levels[-1])
        for level in self._levels[:-1]:
            room[level : level + TILE] = 1
        return room

    def errors(self) -> np.ndarray:
        """Room for the derivatives by those, and behind them for one layer's, transposed."""
        return aligned(self._levels[-1] + TILE * int(self.layers[..., STRIDE].max()))
