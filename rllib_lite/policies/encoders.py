"""From observations to features. Any axes before a space's own shape are kept."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.base.spaces import SpaceTree, has_image_shape
from rllib_lite.errors import InputError

_LARGE_SIDE = 48


class Encoder(nn.Module):
    """Any observation, however nested, as float32 [..., size].

    Choices become one-hot, bytes are scaled from their bounds to [0, 1], and each image goes
    through a `ConvNet`, unless `channels` is empty. An image is a Box of rank 3 whose sides are 8
    or more.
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
        parts = [part(leaf.pick(obs)) for leaf, part in zip(self._leaves, self.parts, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


class ConvNet(nn.Module):
    """An image as [..., size]. Its shorter outer axis holds the channels; on a tie, the last."""

    def __init__(
        self, observation_space: Any, channels: Sequence[int] = (16, 32, 32), size: int = 128
    ) -> None:
        super().__init__()
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 3:
            raise InputError(f"ConvNet takes a Box of rank 3, not {observation_space}")
        self.size, self._shape = size, observation_space.shape
        self.as_floats = AsFloats(observation_space)
        self._channels_last = self._shape[2] <= self._shape[0]
        depth, *sides = np.roll(self._shape, int(self._channels_last)).tolist()
        layers: list[nn.Module] = []
        for filters in channels:
            stride = 4 if min(sides) >= _LARGE_SIDE else 2
            layers += [nn.Conv2d(depth, filters, 2 * stride - 1, stride, stride - 1), nn.ReLU()]
            depth, sides = filters, [math.ceil(side / stride) for side in sides]
        features = nn.Linear(depth * math.prod(sides), size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), features, nn.ReLU())
        for layer in (*layers[::2], features):
            initialize(layer, math.sqrt(2))

    def forward(self, obs: Tensor) -> Tensor:
        images = self.as_floats(obs).reshape(-1, *self._shape)
        features = self.layers(images.permute(0, 3, 1, 2) if self._channels_last else images)
        return features.reshape(*obs.shape[:-3], self.size)


class _NatureNet(nn.Module):
    """The CNN of Mnih et al. (2015)."""

    size = 512

    def __init__(self, space: Any) -> None:
        super().__init__()
        self._shape, self.as_floats = space.shape, AsFloats(space)
        self._channels_last = space.shape[2] <= space.shape[0]
        depth, *sides = np.roll(space.shape, int(self._channels_last)).tolist()
        layers: list[nn.Module] = []
        for filters, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [nn.Conv2d(depth, filters, kernel, stride), nn.ReLU(inplace=True)]
            depth, sides = filters, [(side - kernel) // stride + 1 for side in sides]
        self.convolutions = nn.Sequential(*layers)
        self.features = nn.Linear(depth * math.prod(sides), self.size)
        for layer in (*layers[::2], self.features):
            initialize(layer, math.sqrt(2))

    def forward(self, obs: Tensor) -> Tensor:
        images = self.as_floats(obs).reshape(-1, *self._shape)
        images = images.permute(0, 3, 1, 2) if self._channels_last else images
        # With the channels innermost, a CPU need not reorder each layer's inputs and outputs.
        maps = self.convolutions(images.contiguous(memory_format=torch.channels_last))
        features = self.features(maps.permute(0, 2, 3, 1).flatten(1)).relu()
        return features.reshape(*obs.shape[:-3], self.size)


class AsFloats(nn.Module):
    """Values of a space as float32. Bytes go from their bounds to [0, 1]."""

    low: Tensor
    span: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.from_bounds = True
        """If false, bytes go from 0 to 255, whatever their bounds."""
        self._is_narrow = space.dtype == np.uint8 and (space.low.any() or space.high.min() < 255)
        if self._is_narrow:
            low = torch.tensor(np.array(space.low, np.float32))
            high = torch.tensor(np.array(space.high, np.float32))
            self.register_buffer("low", low, persistent=False)
            self.register_buffer("span", (high - low).clamp(min=1), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if values.dtype != torch.uint8:
            return values.float()
        if self._is_narrow and self.from_bounds:
            return (values.float() - self.low) / self.span
        return values.float().div_(255)


class _Flat(nn.Module):
    def __init__(self, space: Any) -> None:
        super().__init__()
        self.size, self._rank = math.prod(space.shape), len(space.shape)
        self.as_floats = AsFloats(space)

    def forward(self, values: Tensor) -> Tensor:
        return _last_axes_as_one(self.as_floats(values), self._rank)


class _OneHot(nn.Module):
    entry: Tensor
    choice: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        counts, starts = np.ravel(space.nvec if space.shape else space.n), np.ravel(space.start)
        choices = [
            int(start) + n
            for start, count in zip(starts, counts, strict=True)
            for n in range(count)
        ]
        self.size, self._rank = len(choices), len(space.shape)
        entry = np.repeat(np.arange(len(counts)), counts.astype(int))
        self.register_buffer("entry", torch.from_numpy(entry), persistent=False)
        self.register_buffer("choice", torch.tensor(choices), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = _last_axes_as_one(values, self._rank).long()
        return (values.index_select(-1, self.entry) == self.choice).float()


def _part_for(
    space: Any, channels: Sequence[int], cnn: str
) -> ConvNet | _NatureNet | _Flat | _OneHot:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    if channels and has_image_shape(space):
        return _NatureNet(space) if cnn == "nature" else ConvNet(space, channels)
    return _Flat(space)


def _last_axes_as_one(values: Tensor, rank: int) -> Tensor:
    return values.flatten(-rank) if rank else values[..., None]


def initialize(layer: Any, gain: float) -> Any:
    """Orthogonal weights and no bias, as is usual for PPO."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
