"""The built-in network."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.spaces import SpaceTree

_ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class FlatEncoder(nn.Module):
    """Any observation as float32 [n, size]: choices one-hot, bytes scaled to [0, 1]."""

    def __init__(self, observation_space: Space[Any]) -> None:
        super().__init__()
        self._tree = SpaceTree(observation_space)
        self.size = sum(spaces.flatdim(leaf.space) for leaf in self._tree.leaves)

    def forward(self, obs: Any) -> Tensor:
        parts = [_encode(leaf.pick(obs), leaf.space) for leaf in self._tree.leaves]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _encode(values: Tensor, space: Any) -> Tensor:
    if values.ndim != 2:
        values = values.reshape(len(values), math.prod(space.shape))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return values / 255 if values.dtype == torch.uint8 else values.float()
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
    shift = np.cumsum(counts) - counts - np.ravel(space.start).astype(int)
    hot = values.long() + torch.as_tensor(shift, device=values.device)
    return torch.zeros(len(values), int(counts.sum()), device=values.device).scatter_(1, hot, 1.0)


class FullyConnectedNet(nn.Module):
    """An actor and, if asked for, a critic, which share no weights."""

    def __init__(
        self,
        observation_space: Space[Any],
        output_size: int,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        critic: bool = True,
    ) -> None:
        super().__init__()
        self.encoder = FlatEncoder(observation_space)
        widths = [self.encoder.size, *hidden]
        # A small last layer starts the policy near uniform (Andrychowicz et al., 2021).
        self.actor = _layers(widths, output_size, activation, last_gain=0.01)
        self.critic = _layers(widths, 1, activation, last_gain=1.0) if critic else None

    def forward(self, obs: Any) -> Tensor:
        """[n, output_size]."""
        return self.actor(self.encoder(obs))

    def value(self, obs: Any) -> Tensor:
        """[n]."""
        assert self.critic is not None
        return self.critic(self.encoder(obs)).squeeze(1)


def _layers(widths: list[int], outputs: int, activation: str, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [_linear(before, after, math.sqrt(2)), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, _linear(widths[-1], outputs, last_gain))


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
