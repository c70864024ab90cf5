"""Encoders: the first part of a network, which turns observations into a vector of features.

`Encoder` takes any observation space, and has one part for each of its leaves. Axes before a
space's own shape, such as batch and time, are kept.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.base.spaces import SpaceTree, has_image_shape
from rllib_lite.errors import InputError

HIDDEN_GAIN = math.sqrt(2)
"""The gain of a hidden layer's first weights, as is usual for PPO."""
_LARGE_SIDE = 48
"""`ConvNet` shrinks an image with sides of this many pixels or more by 4, and others by 2."""
_NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
"""The filters, kernel size and stride of each convolution in Mnih et al. (2015)."""


class Encoder(nn.Module):
    """Any observation, however nested, as float32 [..., size].

    Choices become one-hot, bytes are scaled from their bounds to [0, 1], and each image goes
    through a `ConvNet`, unless `channels` is empty. An image is a Box of rank 3 whose sides are 8
    or more.

    Args:
        observation_space: The space of one observation.
        channels: The number of filters in each layer of the `ConvNet`.
        cnn: small for `ConvNet`, or nature for the CNN of Mnih et al. (2015).
    """

    def __init__(
        self,
        observation_space: Space[Any],
        channels: Sequence[int] = (16, 32, 32),
        cnn: str = "small",
    ) -> None:
        super().__init__()
        self._leaves = SpaceTree(observation_space).leaves
        parts = [_part_for(leaf.space, channels, cnn) for leaf in self._leaves]
        self.parts = nn.ModuleList(parts)
        self.size: int = sum(part.size for part in parts)

    def forward(self, obs: Any) -> Tensor:
        """The features of all leaves of `obs`, side by side."""
        parts = [part(leaf.pick(obs)) for leaf, part in zip(self._leaves, self.parts, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class ConvNet(nn.Module):
    """A small CNN, from an image to [..., size].

    Args:
        observation_space: A Box of rank 3. The shorter of its first and last axis holds the
            image's channels; on a tie, the last.
        channels: The number of filters in each convolution.
        size: The number of features.
    """

    def __init__(
        self, observation_space: Any, channels: Sequence[int] = (16, 32, 32), size: int = 128
    ) -> None:
        super().__init__()
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise InputError(f"ConvNet takes a Box of rank 3, not {observation_space}")
        self.size = size
        self._shape = observation_space.shape
        self.as_floats = AsFloats(observation_space)
        self._channels_last = _has_channels_last(self._shape)
        depth, sides = _depth_and_sides(self._shape)
        layers: list[nn.Module] = []
        for filters in channels:
            stride = 4 if min(sides) >= _LARGE_SIDE else 2
            convolution = nn.Conv2d(depth, filters, 2 * stride - 1, stride, padding=stride - 1)
            layers += [convolution, nn.ReLU()]
            depth = filters
            sides = [math.ceil(side / stride) for side in sides]
        dense = nn.Linear(depth * math.prod(sides), size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU())
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                initialize(layer, HIDDEN_GAIN)

    def forward(self, obs: Tensor) -> Tensor:
        """The features of each image in `obs`."""
        images = self.as_floats(obs).reshape(-1, *self._shape)
        if self._channels_last:
            images = images.permute(0, 3, 1, 2)
        return self.layers(images).reshape(*obs.shape[:-3], self.size)


class _NatureNet(nn.Module):
    """The CNN of Mnih et al. (2015)."""

    size = 512

    def __init__(self, space: Any) -> None:
        super().__init__()
        self._shape = space.shape
        self.as_floats = AsFloats(space)
        self._channels_last = _has_channels_last(space.shape)
        depth, sides = _depth_and_sides(space.shape)
        layers: list[nn.Module] = []
        for filters, kernel, stride in _NATURE_LAYERS:
            layers += [nn.Conv2d(depth, filters, kernel, stride), nn.ReLU(inplace=True)]
            depth = filters
            sides = [(side - kernel) // stride + 1 for side in sides]
        self.convolutions = nn.Sequential(*layers)
        self.features = nn.Linear(depth * math.prod(sides), self.size)
        for layer in self.convolutions:
            if isinstance(layer, nn.Conv2d):
                initialize(layer, HIDDEN_GAIN)
        initialize(self.features, HIDDEN_GAIN)

    def forward(self, obs: Tensor) -> Tensor:
        images = self.as_floats(obs).reshape(-1, *self._shape)
        if self._channels_last:
            images = images.permute(0, 3, 1, 2)
        # With the channels innermost, a CPU need not reorder each layer's inputs and outputs.
        maps = self.convolutions(images.contiguous(memory_format=torch.channels_last))
        features = self.features(maps.permute(0, 2, 3, 1).flatten(1)).relu()
        return features.reshape(*obs.shape[:-3], self.size)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[2] <= shape[0]


def _depth_and_sides(shape: tuple[int, ...]) -> tuple[int, list[int]]:
    """An image's number of channels, and its height and width."""
    if _has_channels_last(shape):
        return shape[2], [shape[0], shape[1]]
    return shape[0], [shape[1], shape[2]]


class AsFloats(nn.Module):
    """Values of a space as float32. Bytes go from their bounds to [0, 1]."""

    low: Tensor
    span: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.from_bounds = True
        """If false, bytes go from 0 to 255, whatever their bounds."""
        # Whether the space holds bytes whose bounds are not simply 0 and 255.
        self._is_narrow = space.dtype == np.uint8 and (space.low.any() or space.high.min() < 255)
        if self._is_narrow:
            low = torch.tensor(np.array(space.low, np.float32))
            high = torch.tensor(np.array(space.high, np.float32))
            self.register_buffer("low", low, persistent=False)
            self.register_buffer("span", (high - low).clamp(min=1), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """`values` as float32, scaled if they are bytes."""
        if values.dtype != torch.uint8:
            return values.float()
        if self._is_narrow and self.from_bounds:
            return (values.float() - self.low) / self.span
        return values.float().div_(255)


class _Flat(nn.Module):
    """A Box or MultiBinary, as its entries in one row of floats."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size = math.prod(space.shape)
        self._rank = len(space.shape)
        self.as_floats = AsFloats(space)

    def forward(self, values: Tensor) -> Tensor:
        return _last_axes_as_one(self.as_floats(values), self._rank)


class _OneHot(nn.Module):
    """A Discrete or MultiDiscrete, with one feature for each option of each entry."""

    entry: Tensor
    """For each feature, which entry of the observation it looks at."""
    choice: Tensor
    """For each feature, the value of that entry for which it is 1."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts = np.ravel(space.nvec if space.shape else space.n)
        starts = np.ravel(space.start)
        choices: list[int] = []
        for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
            choices.extend(range(start, start + count))
        self.size = len(choices)
        self._rank = len(space.shape)
        entry = np.repeat(np.arange(len(counts)), counts.astype(int))
        self.register_buffer("entry", torch.from_numpy(entry), persistent=False)
        self.register_buffer("choice", torch.tensor(choices), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = _last_axes_as_one(values, self._rank).long()
        return (values.index_select(-1, self.entry) == self.choice).float()


def _part_for(
    space: Any, channels: Sequence[int], cnn: str
) -> ConvNet | _NatureNet | _Flat | _OneHot:
    """The module that encodes one leaf of an observation space."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    if channels and has_image_shape(space):
        return _NatureNet(space) if cnn == "nature" else ConvNet(space, channels)
    return _Flat(space)


def _last_axes_as_one(values: Tensor, rank: int) -> Tensor:
    """Flatten the last `rank` axes. A scalar, of rank 0, gets an axis of one."""
    return values.flatten(-rank) if rank else values[..., None]


def initialize(layer: Any, gain: float) -> Any:
    """Give `layer` orthogonal weights times `gain` and a zero bias, as is usual for PPO.

    Returns the layer.
    """
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
