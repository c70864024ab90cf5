"""One step of all lanes, from NumPy observations to actions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rllib_lite.kernels import why_unavailable
from rllib_lite.policies.moments import LIMIT
from rllib_lite.policies.networks import is_plain
from rllib_lite.policies.packed import Packed
from rllib_lite.policies.policy import Policy

Forward = Callable[[list[np.ndarray]], np.ndarray]
_NOISE_STEPS = 64


class Actor(Protocol):
    width: int
    """How many numbers of each action are noted, for `assess`."""

    def begin(self, rng: np.random.Generator | None) -> None:
        """Take up the policy's weights. Without `rng`, act greedily."""

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """An action for each lane. `time` counts from `begin`."""

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy of each action."""


def actor_for(
    policy: Policy, state: Sequence[np.ndarray], episodes: np.ndarray, began: np.ndarray
) -> Actor:
    """The caller keeps each lane's episode, and the time at which it `began`, in those two."""
    if is_compiled(policy):
        return _CompiledActor(policy, episodes, began)
    return _PlainActor(policy, state)


def is_compiled(policy: object) -> bool:
    return getattr(policy, "is_compiled", False) and not why_unavailable("acting")


class _PlainActor:
    def __init__(self, policy: Policy, state: Sequence[np.ndarray]) -> None:
        self._policy, self._state, self._distribution = policy, state, policy.distribution
        self.width = policy.distribution.size

    def begin(self, rng: np.random.Generator | None) -> None:
        self._forward, self._rng = forward_for(self._policy, self._state), rng

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        if self._rng and time % _NOISE_STEPS == 0:
            self._noise = self._distribution.noise(self._rng, _NOISE_STEPS, len(notes))
        notes[:] = outputs = self._forward(obs)
        noise = self._noise[time % _NOISE_STEPS] if self._rng else None
        return self._distribution.choose(outputs, noise)

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self._distribution.assess(notes, actions)


class _CompiledActor:
    """A lane's action depends on its own episode alone, whichever collector plays it."""

    width = 2

    def __init__(self, policy: Policy, episodes: np.ndarray, began: np.ndarray) -> None:
        from rllib_lite.kernels import acting

        self._policy, self._kernel, self._lanes = policy, acting, (episodes, began)
        self._packed = packed = Packed(policy, with_critic=False)
        self._network = (
            packed.layout.layers[0],
            packed.weights,
            packed.layout.values(),
            packed.is_tanh,
            packed.starts,
            np.zeros(policy.distribution.size, np.float32),
        )
        space: Any = policy.action_space
        self._shape, self._first = (len(began), *space.shape), getattr(space, "start", None)
        self._chosen = np.zeros((len(began), math.prod(space.shape)), np.float32)

    def begin(self, rng: np.random.Generator | None) -> None:
        self._packed.refresh()
        key = int(rng.integers(2**63)) if rng else self._kernel.GREEDY
        self._given = (*self._network, key, *self._lanes)
        normalizers: list[Any] = list(self._policy.normalizers.values())
        self._moments = [(one.mean.numpy(), one.std.numpy()) for one in normalizers]

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        packed, chosen = self._packed, self._chosen
        if packed.is_flat:
            features = _normalized(obs[0], self._moments)
        else:
            features = packed.features(self._policy.normalize([*map(torch.from_numpy, obs)]))
        self._kernel.act(*self._given, time, features, packed.masks(obs), chosen, notes)
        if self._first is None:
            return self._policy.distribution.choose(chosen)
        return np.add(chosen.reshape(self._shape), self._first, dtype=np.int64, casting="unsafe")

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return notes[:, 0], notes[:, 1]


def _normalized(values: np.ndarray, moments: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    for mean, std in moments:
        values = np.minimum(np.maximum((values - mean) / std, -LIMIT), LIMIT)
    return values.reshape(len(values), -1).astype(np.float32, copy=False)


def forward_for(policy: Policy, state: Sequence[np.ndarray] = ()) -> Forward:
    """Good until the policy's weights change. Each call advances `state` in place."""
    space = policy.observation_space
    floats = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
    fast = floats and is_plain(policy.model) and not policy.is_masked
    return numpy_forward(policy) if fast else torch_forward(policy, state)


def torch_forward(policy: Policy, state: Sequence[np.ndarray] = ()) -> Forward:
    def forward(obs: list[np.ndarray]) -> np.ndarray:
        # Copies, since a model may change its inputs, or hand them back as its next state.
        outputs, after = policy.step(
            *([torch.tensor(one) for one in part] for part in (obs, state))
        )
        for kept, part in zip(state, after, strict=True):
            kept[:] = part.numpy()
        return outputs.numpy()

    return forward


def numpy_forward(policy: Policy) -> Forward:
    """The fast path, for the built-in network on one Box: at this size, calls are the cost."""
    layers: list[Any] = list(policy.model.actor)
    weights = [one.weight.detach().numpy().T.copy() for one in layers[::2]]
    biases = [one.bias.detach().numpy().copy() for one in layers[::2]]
    is_tanh = any(isinstance(layer, nn.Tanh) for layer in layers)
    # tanh(x) = 2 sigmoid(2x) - 1, which is five times as fast once the layers round it do the rest.
    for at in range(len(weights) - 1) if is_tanh else ():
        weights[at], biases[at] = 2 * weights[at], 2 * biases[at]
        weights[at + 1], biases[at + 1] = (
            2 * weights[at + 1],
            biases[at + 1] - weights[at + 1].sum(0),
        )
    activate = torch.sigmoid_ if is_tanh else torch.relu_
    normalizers: list[Any] = list(policy.normalizers.values())
    moments = [(one.mean.numpy(), one.std.numpy()) for one in normalizers]

    def forward(obs: list[np.ndarray]) -> np.ndarray:
        values = _normalized(obs[0], moments)
        for at, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            if at:
                activate(torch.from_numpy(values))
            values = values.dot(weight)
            values += bias
        return values

    return forward
