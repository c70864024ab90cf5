"""Where a network's numbers lie in the flat float32 arrays of the kernels. Needs no Numba.

Weights. A layer is a table [1 + inputs, outputs] whose first row is the bias. The table is padded
with zeros to whole blocks of the matrix product, so its rows lie `stride` entries apart. The
tables follow one another in one vector. Gradients and Adam's moments have the same layout.

Activations. Steps pass through a network TILE at a time. A scratch buffer has a block
[1 + width, TILE] for the inputs and for each layer's outputs, with a column for each step. So SIMD
vectors run along the steps, and no layer's width needs to fill them. A block's first row is ones,
which the bias multiplies. Unit `u` of the step in column `c` is at `block + (1 + u) * TILE + c`.

Deltas. The derivative of the loss by an activation lies at the same position of a second buffer.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

LANES = 16
"""The floats in one SIMD vector, which is also one cache line."""
ROWS = 4
"""The rows in one block of a matrix product."""
TILE = 64
"""The steps that pass through all layers together."""
LINE = 256
"""The length of a weight vector is a multiple of this. A norm keeps so many partial sums."""

# The columns of `WeightLayout.layers`.
TABLE = 0  # Where the layer's table starts in the weight vector.
INPUTS = 1  # How many inputs it has.
OUTPUTS = 2  # How many outputs it has.
STRIDE = 3  # The distance between the rows of its table.
INPUT_BLOCK = 4  # Where the block of its inputs starts in the activations.
OUTPUT_BLOCK = 5  # Where the block of its outputs starts.
_COLUMNS = 6


def padded(size: int, unit: int) -> int:
    """`size` rounded up to a multiple of `unit`."""
    return (size + unit - 1) // unit * unit


def aligned(size: int) -> np.ndarray:
    """An array of `size` float32 zeros that starts on a cache line."""
    buffer = np.zeros(size + LANES, np.float32)
    start = (-buffer.ctypes.data // buffer.itemsize) % LANES
    return buffer[start : start + size]


class WeightLayout:
    """The layout of one or more networks that read the same inputs, such as actor and critic.

    Args:
        hidden: The widths of the hidden layers, which are the same in all the networks.
        inputs: The number of input features.
        outputs: The number of outputs of each network.
        loose: The number of parameters that are in no layer, such as a Gaussian policy's log
            standard deviations. They come first in the weight vector.
    """

    def __init__(
        self, hidden: Sequence[int], inputs: int, outputs: Sequence[int], loose: int
    ) -> None:
        self._loose = loose
        block_heights = [padded(width, LANES) + ROWS for width in (inputs, *hidden, max(outputs))]
        self._block_starts = (TILE * np.cumsum([0, *block_heights])).tolist()
        """Where each block of activations starts, followed by the end of the last."""

        layers = []
        table = padded(loose, LANES)
        for network_outputs in outputs:
            widths = [inputs, *hidden, network_outputs]
            for level, (fan_in, fan_out) in enumerate(pairwise(widths)):
                stride = padded(fan_out, LANES)
                if stride % 128 == 0:
                    stride += LANES  # Otherwise a column of the table falls into few cache sets.
                input_block = self._block_starts[level]
                output_block = self._block_starts[level + 1]
                layers.append([table, fan_in, fan_out, stride, input_block, output_block])
                table += (padded(fan_in, ROWS) + ROWS) * stride
        self.layers = np.array(layers).reshape(len(outputs), -1, _COLUMNS)
        """[networks, layers, columns], with the columns TABLE to OUTPUT_BLOCK."""
        self.size = padded(table, LINE)
        """The length of the weight vector."""

    def places(self) -> np.ndarray:
        """The position of every parameter in the weight vector, in torch's order.

        The loose parameters come first, and then each layer's weight [outputs, inputs] and bias.
        """
        places = [np.arange(self._loose)]
        for layer in self.layers.reshape(-1, _COLUMNS).tolist():
            row_starts = layer[TABLE] + layer[STRIDE] * np.arange(1 + layer[INPUTS])
            transposed_table = row_starts + np.arange(layer[OUTPUTS])[:, None]
            places.append(transposed_table[:, 1:].ravel())
            places.append(transposed_table[:, 0])
        return np.concatenate(places)

    def values(self) -> np.ndarray:
        """A new scratch buffer for the activations of one tile, with its rows of ones filled in."""
        activations = aligned(self._block_starts[-1])
        for block in self._block_starts[:-1]:
            activations[block : block + TILE] = 1
        return activations

    def deltas(self) -> np.ndarray:
        """A new scratch buffer for the derivatives by the activations of one tile.

        Behind those, it has space for the transposed deltas of one layer.
        """
        largest_stride = int(self.layers[..., STRIDE].max())
        return aligned(self._block_starts[-1] + TILE * largest_stride)
