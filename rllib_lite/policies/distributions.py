"""From a network's outputs to actions, for each kind of action space.

Randomness comes in as uniform numbers from `noise.py`, so sampling is one cheap NumPy function.
`torch.distributions` would cost more per step than a small network does; tests hold these equal
to it. Outputs are [n, size] and actions [n, *space.shape].
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from rllib_lite.base.spaces import SpaceTree, is_nested, option_counts, real_bounds, side_by_side
from rllib_lite.policies.noise import standard_normal, weighted_choice

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
ILLEGAL = -1e9
"""The output for a masked action. Minus infinity would make NaN of its share of the entropy."""


class Distribution(nn.Module):
    size: int
    """How many outputs the network must give."""
    noise_size: int
    """How many uniform numbers it takes to sample one action."""
    dtype = torch.int64
    """That of the actions that `choose` gives."""

    def __init__(self, space: Any, size: int, noise_size: int) -> None:
        super().__init__()
        self.space = space
        self.size = size
        self.noise_size = noise_size

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """A sample by the uniform `noise`, [n, noise_size]. Without it, the likeliest action."""
        raise NotImplementedError

    def blank(self, *size: int) -> np.ndarray:
        """Valid actions in the dtype that `choose` gives, [*size, *space.shape]."""
        action = self.choose(np.zeros((1, self.size), np.float32))[0]
        return np.broadcast_to(action, (*size, *action.shape)).copy()

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action and the entropy of each distribution, [n]."""
        raise NotImplementedError

    def greedy(self, outputs: Tensor) -> Tensor:
        """`for_env(choose(outputs))` in torch, for export, [n, entries] and in any dtype."""
        raise NotImplementedError

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """A copy of `actions` that the space contains."""
        return actions.astype(self.space.dtype)

    def split(self, actions: Tensor) -> list[Tensor]:
        """One tensor for each leaf of the space, as a batch stores them."""
        return [actions]

    def join(self, leaves: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return leaves[0]


class Categorical(Distribution):
    """Discrete and MultiDiscrete. The outputs are the logits of each choice's options."""

    start: Tensor

    def __init__(self, space: Any) -> None:
        self._counts = option_counts(space)
        super().__init__(space, sum(self._counts), noise_size=len(self._counts))
        self._options = _stretches(self._counts)
        self._start = np.ravel(space.start).astype(np.int64)
        self.register_buffer("start", torch.tensor(self._start), persistent=False)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        picks = np.empty((len(outputs), len(self._counts)), np.int64)
        for choice, options in enumerate(self._options):
            logits = outputs[:, options]
            if noise is None:
                picks[:, choice] = logits.argmax(1)
            else:
                weights = np.exp(logits - logits.max(1, keepdims=True))
                picks[:, choice] = weighted_choice(weights, noise[:, choice])
        return (picks + self._start).reshape(-1, *self.space.shape)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        picks = actions.reshape(len(actions), len(self._counts)) - self.start
        # With the choices on the first axis, torch's CPU softmax is several times faster.
        log_probs = [part.log_softmax(0) for part in outputs.T.split(self._counts)]
        taken = sum(part.gather(0, picks[None, :, at])[0] for at, part in enumerate(log_probs))
        entropy = sum(-(part.exp() * part).sum(0) for part in log_probs)
        return torch.as_tensor(taken), torch.as_tensor(entropy)

    def greedy(self, outputs: Tensor) -> Tensor:
        picks = [part.argmax(1) for part in outputs.split(self._counts, 1)]
        return torch.stack(picks, 1) + self.start


class Bernoulli(Distribution):
    """MultiBinary."""

    dtype = torch.int8

    def __init__(self, space: spaces.MultiBinary) -> None:
        entries = math.prod(space.shape)
        super().__init__(space, entries, noise_size=entries)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        # A uniform number's logit is below the output with just the probability of a 1.
        threshold = 0 if noise is None else np.log(noise) - np.log1p(-noise)
        return (outputs > threshold).astype(np.int8).reshape(-1, *self.space.shape)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        softplus = functional.softplus(outputs)
        log_prob = actions.reshape(outputs.shape) * outputs - softplus
        return log_prob.sum(1), (softplus - outputs.sigmoid() * outputs).sum(1)

    def greedy(self, outputs: Tensor) -> Tensor:
        return outputs > 0


class Gaussian(Distribution):
    """Box: independent normals with a learned spread. Only the environment sees them clipped.

    Outputs, spread and densities are in units in which the bounds are -1 and 1. Actions are in
    the environment's.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self, space: spaces.Box, initial_log_std: float, *, to_bounds: bool = True
    ) -> None:
        entries = math.prod(space.shape)
        super().__init__(space, entries, noise_size=2 * entries)
        if to_bounds:
            self._centre, self._scale = _centre_and_scale(space)
        else:
            self._centre = np.zeros(entries)
            self._scale = np.ones(entries)
        scaled = (self._centre != 0) | (self._scale != 1)
        self._is_scaled = bool(scaled.any())
        # A spread of 1 puts a third of the actions on the bounds, which draws the mean away from
        # the best action. Published settings for -1 to 1 count on it, so only others are halved.
        self.log_std = nn.Parameter(torch.tensor(initial_log_std - math.log(2) * scaled).float())
        # A narrow range far from zero needs all the digits that the space has.
        self._dtype = np.promote_types(np.float32, space.dtype)
        self.dtype = getattr(torch, self._dtype.name if self._is_scaled else "float32")
        for name, values in (("centre", self._centre), ("scale", self._scale)):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        if noise is not None:
            outputs = outputs + standard_normal(noise) * np.exp(self.log_std.numpy(force=True))
        if self._is_scaled:
            outputs = outputs * self._scale + self._centre
        dtype = self._dtype if self._is_scaled else np.float32
        return outputs.astype(dtype, copy=False).reshape(-1, *self.space.shape)

    def in_units(self, actions: Tensor) -> Tensor:
        """`actions` in the units of the outputs, [n, entries]."""
        flat = actions.reshape(len(actions), len(self._centre))
        return ((flat - self.centre) / self.scale).float() if self._is_scaled else flat

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        distance = (self.in_units(actions) - outputs) * (-self.log_std).exp()
        normaliser = self.log_std.sum() + self.size * HALF_LOG_2PI
        log_prob = -0.5 * distance.square().sum(1) - normaliser
        return log_prob, (normaliser + 0.5 * self.size).expand_as(log_prob)

    def greedy(self, outputs: Tensor) -> Tensor:
        space = self.space
        low, high = (
            torch.tensor(b.ravel().tolist(), dtype=torch.float64) for b in (space.low, space.high)
        )
        actions = outputs.double() * self.scale + self.centre if self._is_scaled else outputs
        return (actions if space.dtype.kind == "f" else actions.round()).double().clamp(low, high)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        space = self.space
        actions = actions if space.dtype.kind == "f" else np.rint(actions)
        return super().for_env(np.minimum(np.maximum(actions, space.low), space.high))


def _centre_and_scale(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half the width of each entry's range. An open range counts as 2 wide."""
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    has_low, has_high = real_bounds(space)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return (low + high) / 2, np.where(high > low, (high - low) / 2, 1)


class Joint(Distribution):
    """Dict and Tuple: independent parts. An action is all their entries in a row of float64."""

    def __init__(self, space: Space[Any], initial_log_std: float, *, to_bounds: bool) -> None:
        tree = SpaceTree(space)
        parts = [
            distribution_for(leaf.space, initial_log_std, to_bounds=to_bounds)
            for leaf in tree.leaves
        ]
        noise_sizes = [part.noise_size for part in parts]
        super().__init__(space, sum(part.size for part in parts), sum(noise_sizes))
        self._noise_columns = _stretches(noise_sizes)
        self.parts, self._parts, self._tree = nn.ModuleList(parts), parts, tree
        self._outputs = _stretches([part.size for part in parts])
        self._entries = _stretches([math.prod(part.space.shape) for part in parts])

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        chosen = [
            part.choose(outputs[:, columns], None if noise is None else noise[:, noise_columns])
            for part, columns, noise_columns in zip(
                self._parts, self._outputs, self._noise_columns, strict=True
            )
        ]
        return np.concatenate([own.reshape(len(outputs), -1) for own in chosen], 1, dtype=float)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        each = zip(self._parts, self._outputs, self.split(actions), strict=True)
        found = [part.assess(outputs[:, own], taken) for part, own, taken in each]
        log_probs, entropy = (torch.stack(own).sum(0) for own in zip(*found, strict=True))
        return log_probs, entropy

    def greedy(self, outputs: Tensor) -> Tensor:
        each = zip(self._parts, self._outputs, strict=True)
        return torch.cat([part.greedy(outputs[:, own]).double() for part, own in each], 1)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        each = zip(self._parts, self.split(torch.from_numpy(actions)), strict=True)
        leaves = [part.for_env(own.numpy()) for part, own in each]
        # Plain ints for Discrete, which an environment may well use as keys or indices.
        rows = [
            own.tolist() if isinstance(part.space, spaces.Discrete) else list(map(np.asarray, own))
            for part, own in zip(self._parts, leaves, strict=True)
        ]
        return side_by_side([self._tree.unflatten(row) for row in zip(*rows, strict=True)])

    def split(self, actions: Tensor) -> list[Tensor]:
        return [
            actions[:, own].reshape(-1, *part.space.shape).to(part.dtype).contiguous()
            for part, own in zip(self._parts, self._entries, strict=True)
        ]

    def join(self, leaves: Sequence[Tensor]) -> Tensor:
        return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in leaves], 1)


def _stretches(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def distribution_for(
    space: Space[Any], initial_log_std: float, *, to_bounds: bool = True
) -> Distribution:
    """The usual distribution for an action space. Without `to_bounds`, a Box is not scaled."""
    if is_nested(space):
        return Joint(space, initial_log_std, to_bounds=to_bounds)
    if isinstance(space, spaces.Box):
        return Gaussian(space, initial_log_std, to_bounds=to_bounds)
    return Bernoulli(space) if isinstance(space, spaces.MultiBinary) else Categorical(space)
