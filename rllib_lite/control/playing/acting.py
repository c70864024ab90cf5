"""Actors: what turns one step's observations, from all environment slots, into actions.

`PlainActor` runs the network in torch. `compiled_acting.py` has the fast path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_lite.policies.noise import uniform_noise
from rllib_lite.policies.policy import Policy


@dataclass
class Positions:
    """Where each environment slot stands. The player updates or replaces both arrays."""

    episode_ids: np.ndarray
    start_times: np.ndarray
    """The time at which each slot's episode began. Negative if that was in an earlier batch."""

    def noise(self, key: int, time: int, count: int) -> np.ndarray:
        """`count` uniform numbers for the step that each slot takes at `time`."""
        return uniform_noise(key, self.episode_ids, time - self.start_times, count)


class Actor(Protocol):
    """Chooses the actions that `ControlPlayer` takes. `act` runs once for every step."""

    width: int
    """How many numbers `act` writes into `notes` for each action."""

    def begin(self, noise_key: int | None) -> None:
        """Start a batch with the policy's present weights. Without `noise_key`, act greedily."""

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """An action for each slot. `time` counts the steps since `begin`.

        It fills `notes`, [slots, width], with whatever `assess` is going to need.
        """

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy of each action of a finished batch."""


class PlainActor:
    """Runs any network in torch. Each step advances the recurrent `state` in place."""

    def __init__(self, policy: Policy, positions: Positions, state: Sequence[np.ndarray]) -> None:
        self._policy = policy
        self._positions = positions
        self._state = state
        self._noise_key: int | None = None
        self.width = policy.distribution.size

    def begin(self, noise_key: int | None) -> None:
        """Start a batch. The policy is run as it is, so there are no weights to copy."""
        self._noise_key = noise_key

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """An action for each slot. `notes` gets the network's outputs."""
        # Copies, since a user's model may change its inputs, or return them as its next state.
        obs_tensors = [torch.tensor(leaf) for leaf in obs]
        state_tensors = [torch.tensor(part) for part in self._state]
        outputs, next_state = self._policy.step(obs_tensors, state_tensors)
        for part, next_part in zip(self._state, next_state, strict=True):
            part[:] = next_part.numpy()
        notes[:] = outputs.numpy()

        distribution = self._policy.distribution
        if self._noise_key is None:
            return distribution.choose(notes)
        noise = self._positions.noise(self._noise_key, time, distribution.noise_size)
        return distribution.choose(notes, noise)

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and entropies, from the network's outputs in `notes`."""
        return self._policy.distribution.assess(notes, actions)
