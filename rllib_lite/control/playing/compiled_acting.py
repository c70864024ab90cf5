"""The fast path for acting: the built-in dense network, computed by `kernels/acting.py`.

A slot's action does not depend on the slots beside it, not even in its rounding.
tests/agents/test_acting.py holds these actors equal to `PlainActor`.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_lite.control.playing.acting import Actor, Positions
from rllib_lite.kernels import acting as kernel
from rllib_lite.policies.distributions import Categorical, Gaussian
from rllib_lite.policies.moments import LIMIT
from rllib_lite.policies.packed import PackedNetwork
from rllib_lite.policies.policy import Policy


def compiled_actor(policy: Policy, positions: Positions) -> Actor:
    """The fastest actor for a policy whose network is the built-in dense one."""
    if type(policy.distribution) in (Categorical, Gaussian):
        return _SamplingActor(policy, positions)
    return _ForwardActor(policy, positions)


class _CompiledNetwork:
    """The policy's actor network, as the arguments that the kernels take."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.packed = PackedNetwork(policy, with_critic=False)
        layout = self.packed.layout
        self.arguments = (
            layout.layers[0],
            self.packed.weights,
            layout.values(),
            self.packed.is_tanh,
        )
        self._moments: list[tuple[np.ndarray, np.ndarray]] = []

    def refresh(self) -> None:
        """Copy the policy's present weights and observation statistics."""
        self.packed.refresh()
        normalizers: list[Any] = list(self._policy.normalizers.values())
        self._moments = [(moments.mean.numpy(), moments.std.numpy()) for moments in normalizers]

    def features(self, obs: list[np.ndarray]) -> np.ndarray:
        """The inputs of the first layer, [slots, features]."""
        if not self.packed.is_flat:
            normalized = self._policy.normalize([torch.from_numpy(leaf) for leaf in obs])
            return self.packed.features(normalized)
        # One Box of floats is standardised in NumPy, whose calls cost far less than torch's.
        values = obs[0]
        for mean, std in self._moments:
            values = np.minimum(np.maximum((values - mean) / std, -LIMIT), LIMIT)
        return values.reshape(len(values), -1).astype(np.float32, copy=False)


class _SamplingActor:
    """For categorical and Gaussian policies: one kernel runs the network and samples."""

    width = 2  # The log-probability and the entropy.

    def __init__(self, policy: Policy, positions: Positions) -> None:
        self._distribution = policy.distribution
        self._network = _CompiledNetwork(policy)
        self._positions = positions
        self._probabilities = np.zeros(policy.distribution.size, np.float32)
        space: Any = policy.action_space
        self._action_entries = math.prod(space.shape)
        self._action_shape = (-1, *space.shape)
        self._first_choice = getattr(space, "start", None)

    def begin(self, noise_key: int | None) -> None:
        """Copy the policy's weights, and gather the arguments that last for the whole batch."""
        self._network.refresh()
        self._arguments = (
            *self._network.arguments,
            self._network.packed.starts,
            self._probabilities,
            kernel.GREEDY if noise_key is None else noise_key,
        )

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """An action for each slot. `notes` gets its log-probability and the entropy."""
        features = self._network.features(obs)
        masks = self._network.packed.masks(obs)
        episode_ids = self._positions.episode_ids
        start_times = self._positions.start_times
        actions = np.empty((len(notes), self._action_entries), np.float32)
        kernel.act(
            *self._arguments, episode_ids, start_times, time, features, masks, actions, notes
        )
        if self._first_choice is None:  # A Box: from -1 to 1 into the environment's units.
            return self._distribution.choose(actions)
        choices = actions.reshape(self._action_shape)
        return np.add(choices, self._first_choice, dtype=np.int64, casting="unsafe")

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and entropies that the kernel wrote into `notes`."""
        return notes[:, 0], notes[:, 1]


class _ForwardActor:
    """For other distributions, such as SAC's and DQN's, which sample from the kernel's outputs."""

    def __init__(self, policy: Policy, positions: Positions) -> None:
        self._distribution = policy.distribution
        self._network = _CompiledNetwork(policy)
        self._positions = positions
        self._noise_key: int | None = None
        self.width = policy.distribution.size

    def begin(self, noise_key: int | None) -> None:
        """Start a batch with a copy of the policy's weights."""
        self._network.refresh()
        self._noise_key = noise_key

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """An action for each slot. `notes` gets the network's outputs."""
        features = self._network.features(obs)
        masks = self._network.packed.masks(obs)
        kernel.network_outputs(*self._network.arguments, features, masks, notes)
        if self._noise_key is None:
            return self._distribution.choose(notes)
        episode_ids = self._positions.episode_ids
        start_times = self._positions.start_times
        noise = np.empty((len(notes), self._distribution.noise_size))
        kernel.fill_noise(self._noise_key, episode_ids, start_times, time, noise)
        return self._distribution.choose(notes, noise)

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and entropies, from the network's outputs in `notes`."""
        return self._distribution.assess(notes, actions)
