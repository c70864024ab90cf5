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

from rllib_lite.base.spaces import SpaceTree, finite_bounds, is_nested, option_counts, stack_actions
from rllib_lite.policies.noise import standard_normal, weighted_choice

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
ILLEGAL = -1e9
"""The output for a masked action. Minus infinity would make NaN of its share of the entropy."""


class Distribution(nn.Module):
    """Turns a network's outputs into actions of `space`, and gives actions' probabilities."""

    size: int
    """How many outputs the network must give."""
    noise_size: int
    """How many uniform numbers it takes to sample one action."""
    dtype = torch.int64
    """The dtype of the actions that `choose` gives."""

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
    """Discrete and MultiDiscrete actions. The outputs are the logits of each entry's options."""

    start: Tensor

    def __init__(self, space: Any) -> None:
        self._counts = option_counts(space)
        super().__init__(space, sum(self._counts), noise_size=len(self._counts))
        self._option_columns = _consecutive_slices(self._counts)
        self._start = np.ravel(space.start).astype(np.int64)
        self.register_buffer("start", torch.tensor(self._start), persistent=False)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Sample each entry from the softmax of its logits. Without `noise`, take the largest."""
        picks = np.empty((len(outputs), len(self._counts)), np.int64)
        for entry, columns in enumerate(self._option_columns):
            logits = outputs[:, columns]
            if noise is None:
                picks[:, entry] = logits.argmax(1)
            else:
                weights = np.exp(logits - logits.max(1, keepdims=True))
                picks[:, entry] = weighted_choice(weights, noise[:, entry])
        return (picks + self._start).reshape(-1, *self.space.shape)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy, each summed over the action's entries."""
        picks = actions.reshape(len(actions), len(self._counts)) - self.start
        # With the options on the first axis, torch's CPU softmax is several times faster.
        by_entry = [logits.log_softmax(0) for logits in outputs.T.split(self._counts)]
        log_prob = sum(
            log_probs.gather(0, picks[None, :, entry])[0]
            for entry, log_probs in enumerate(by_entry)
        )
        entropy = sum(-(log_probs.exp() * log_probs).sum(0) for log_probs in by_entry)
        return torch.as_tensor(log_prob), torch.as_tensor(entropy)

    def greedy(self, outputs: Tensor) -> Tensor:
        """The option with the largest logit, for each entry."""
        picks = [logits.argmax(1) for logits in outputs.split(self._counts, 1)]
        return torch.stack(picks, 1) + self.start


class Bernoulli(Distribution):
    """MultiBinary actions. The outputs are the logits of each entry being 1."""

    dtype = torch.int8

    def __init__(self, space: spaces.MultiBinary) -> None:
        entries = math.prod(space.shape)
        super().__init__(space, entries, noise_size=entries)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Sample each entry as 0 or 1. Without `noise`, take the likelier."""
        # A uniform number's logit is below the output with just the probability of a 1.
        threshold = 0 if noise is None else np.log(noise) - np.log1p(-noise)
        return (outputs > threshold).astype(np.int8).reshape(-1, *self.space.shape)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy, each summed over the action's entries."""
        softplus = functional.softplus(outputs)
        log_prob = (actions.reshape(outputs.shape) * outputs - softplus).sum(1)
        entropy = (softplus - outputs.sigmoid() * outputs).sum(1)
        return log_prob, entropy

    def greedy(self, outputs: Tensor) -> Tensor:
        """True for each entry that is more likely 1 than 0."""
        return outputs > 0


class Gaussian(Distribution):
    """Box actions: independent normals with a learned standard deviation.

    The outputs are the means. They, the standard deviation and the densities are in units in
    which the bounds are -1 and 1. Actions are in the environment's units, and only the
    environment sees them clipped. Without `to_bounds`, the two units are the same.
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
        is_entry_scaled = (self._centre != 0) | (self._scale != 1)
        self._is_scaled = bool(is_entry_scaled.any())

        # A standard deviation of 1 puts a third of the actions on the bounds, which draws the mean
        # away from the best action. Published settings for bounds of -1 to 1 count on that, so it
        # is halved only for other bounds.
        log_std = np.where(is_entry_scaled, initial_log_std - math.log(2), initial_log_std)
        self.log_std = nn.Parameter(torch.tensor(log_std).float())

        # A narrow range far from zero needs all the digits that the space has.
        self._dtype = np.promote_types(np.float32, space.dtype)
        self.dtype = getattr(torch, self._dtype.name if self._is_scaled else "float32")
        self.register_buffer("centre", torch.tensor(self._centre), persistent=False)
        self.register_buffer("scale", torch.tensor(self._scale), persistent=False)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """A sample in the environment's units, not yet clipped. Without `noise`, the mean."""
        if noise is not None:
            outputs = outputs + standard_normal(noise) * np.exp(self.log_std.numpy(force=True))
        if self._is_scaled:
            outputs = outputs * self._scale + self._centre
        dtype = self._dtype if self._is_scaled else np.float32
        return outputs.astype(dtype, copy=False).reshape(-1, *self.space.shape)

    def in_units(self, actions: Tensor) -> Tensor:
        """`actions` in the units of the outputs, [n, entries]."""
        flat = actions.reshape(len(actions), len(self._centre))
        if not self._is_scaled:
            return flat
        return ((flat - self.centre) / self.scale).float()

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density and the entropy, each summed over the action's entries."""
        z_scores = (self.in_units(actions) - outputs) * (-self.log_std).exp()
        log_normaliser = self.log_std.sum() + self.size * HALF_LOG_2PI
        log_prob = -0.5 * z_scores.square().sum(1) - log_normaliser
        entropy = log_normaliser + 0.5 * self.size
        return log_prob, entropy.expand_as(log_prob)

    def greedy(self, outputs: Tensor) -> Tensor:
        """The mean in the environment's units, rounded and clipped as by `for_env`."""
        space = self.space
        low = torch.tensor(space.low.ravel().tolist(), dtype=torch.float64)
        high = torch.tensor(space.high.ravel().tolist(), dtype=torch.float64)
        actions = outputs
        if self._is_scaled:
            actions = outputs.double() * self.scale + self.centre
        if space.dtype.kind != "f":
            actions = actions.round()
        return actions.double().clamp(low, high)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """A copy of `actions` within the bounds, and rounded if the Box holds whole numbers."""
        space = self.space
        if space.dtype.kind != "f":
            actions = np.rint(actions)
        return super().for_env(np.minimum(np.maximum(actions, space.low), space.high))


def _centre_and_scale(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half the width of each entry's range. An open range counts as 2 wide."""
    low = space.low.astype(np.float64).ravel()
    high = space.high.astype(np.float64).ravel()
    has_low, has_high = finite_bounds(space)
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    centre = (low + high) / 2
    scale = np.where(high > low, (high - low) / 2, 1)
    return centre, scale


class Joint(Distribution):
    """Dict and Tuple actions: an independent distribution for each leaf of the space.

    An action is one row of float64, with the entries of all leaves side by side. The parts'
    outputs and their noise lie side by side too.
    """

    def __init__(self, space: Space[Any], initial_log_std: float, *, to_bounds: bool) -> None:
        tree = SpaceTree(space)
        parts = [
            distribution_for(leaf.space, initial_log_std, to_bounds=to_bounds)
            for leaf in tree.leaves
        ]
        output_sizes = [part.size for part in parts]
        noise_sizes = [part.noise_size for part in parts]
        action_sizes = [math.prod(part.space.shape) for part in parts]
        super().__init__(space, sum(output_sizes), sum(noise_sizes))
        self.parts = nn.ModuleList(parts)  # Registers their parameters.
        self._parts = parts
        self._tree = tree
        self._output_columns = _consecutive_slices(output_sizes)
        self._noise_columns = _consecutive_slices(noise_sizes)
        self._action_columns = _consecutive_slices(action_sizes)

    def choose(self, outputs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        """Let each part choose from its own columns of `outputs` and of `noise`."""
        leaves = []
        for part, output_columns, noise_columns in zip(
            self._parts, self._output_columns, self._noise_columns, strict=True
        ):
            part_noise = None if noise is None else noise[:, noise_columns]
            leaf = part.choose(outputs[:, output_columns], part_noise)
            leaves.append(leaf.reshape(len(outputs), -1))
        return np.concatenate(leaves, 1, dtype=float)

    def assess(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy, each summed over the parts."""
        log_probs = []
        entropies = []
        leaves = self.split(actions)
        for part, columns, leaf in zip(self._parts, self._output_columns, leaves, strict=True):
            log_prob, entropy = part.assess(outputs[:, columns], leaf)
            log_probs.append(log_prob)
            entropies.append(entropy)
        return torch.stack(log_probs).sum(0), torch.stack(entropies).sum(0)

    def greedy(self, outputs: Tensor) -> Tensor:
        """The greedy actions of all parts, side by side."""
        leaves = [
            part.greedy(outputs[:, columns]).double()
            for part, columns in zip(self._parts, self._output_columns, strict=True)
        ]
        return torch.cat(leaves, 1)

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        """For each row of `actions`, the dict or tuple that the environment takes."""
        values_by_leaf = []
        for part, leaf in zip(self._parts, self.split(torch.from_numpy(actions)), strict=True):
            values = part.for_env(leaf.numpy())
            if isinstance(part.space, spaces.Discrete):
                # Plain ints, which an environment may well use as keys or indices.
                values_by_leaf.append(values.tolist())
            else:
                values_by_leaf.append([np.asarray(value) for value in values])
        rows = zip(*values_by_leaf, strict=True)
        return stack_actions([self._tree.unflatten(row) for row in rows])

    def split(self, actions: Tensor) -> list[Tensor]:
        """One tensor for each leaf of the space, in that leaf's shape and its part's dtype."""
        return [
            actions[:, columns].reshape(-1, *part.space.shape).to(part.dtype).contiguous()
            for part, columns in zip(self._parts, self._action_columns, strict=True)
        ]

    def join(self, leaves: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return torch.cat([leaf.reshape(len(leaf), -1).double() for leaf in leaves], 1)


def _consecutive_slices(sizes: Sequence[int]) -> list[slice]:
    """Slices of these sizes that follow each other from 0."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def distribution_for(
    space: Space[Any], initial_log_std: float, *, to_bounds: bool = True
) -> Distribution:
    """The usual distribution for an action space. Without `to_bounds`, a Box is not scaled."""
    if is_nested(space):
        return Joint(space, initial_log_std, to_bounds=to_bounds)
    if isinstance(space, spaces.Box):
        return Gaussian(space, initial_log_std, to_bounds=to_bounds)
    if isinstance(space, spaces.MultiBinary):
        return Bernoulli(space)
    return Categorical(space)
