"""The dynamics model: an ensemble that predicts the next observation, reward and termination.

A run with a `dynamics` section learns one, and imagines rollouts with it (DYNA). The model is
saved as part of the policy, where users find it as `policy.dynamics_model`.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn import functional

from rllib_lite.errors import InputError
from rllib_lite.policies.encoders import Encoder

_FIRST_TERMINATION_LOGIT = -4
"""Few steps end an episode, so a new model gives that a probability of about 2%."""


class DynamicsModel(nn.Module):
    """An ensemble of `members` dense networks, each with layers of the `hidden` widths.

    Users call `predict_delta` and `predict_next`. A delta is the next observation less the present
    one. Each layer of all members runs as one batched matrix product.
    """

    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self, observation_space: Any, action_space: Space[Any], members: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.space = observation_space
        self.members = members
        self._action_space = action_space
        self._actions = Encoder(action_space, channels=())

        obs_size = math.prod(self.space.shape)
        input_size = obs_size + self._actions.size
        target_size = obs_size + 1  # The delta and the reward.
        output_size = target_size + 1  # The last output is the logit of termination.
        widths = [input_size, *hidden, output_size]
        self.weights = nn.ParameterList(
            torch.randn(members, fan_in, fan_out) / math.sqrt(fan_in)
            for fan_in, fan_out in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for width in widths[1:])
        self.biases[-1].data[..., -1] = _FIRST_TERMINATION_LOGIT

        self.register_buffer("input_mean", torch.zeros(input_size))
        self.register_buffer("input_std", torch.ones(input_size))
        self.register_buffer("target_mean", torch.zeros(target_size))
        self.register_buffer("target_std", torch.ones(target_size))
        self.requires_grad_(False)  # So that the policy's optimiser leaves the model alone.

    def predict_delta(self, obs: Any, action: Any) -> np.ndarray:
        """The members' mean of the next observation less `obs`, for one step or a batch."""
        obs = np.array(obs, np.float32)
        action = np.array(action)
        action_space = self._action_space
        action_shape = action_space.shape or ()
        batch_rank = max(obs.ndim - len(self.space.shape), 0)
        batch_shape = obs.shape[:batch_rank]
        if (
            obs.shape != batch_shape + self.space.shape
            or action.shape != batch_shape + action_shape
        ):
            raise InputError(
                f"obs and action have the shapes {obs.shape} and {action.shape}; give "
                f"{self.space.shape} and {action_space.shape}, or batches of them"
            )

        if isinstance(action_space, spaces.Box):
            action = action.clip(action_space.low, action_space.high)
        action = np.array(action, action_space.dtype).reshape(-1, *action_shape)
        flat_obs = torch.from_numpy(obs).reshape(len(action), -1)
        inputs = self.inputs(flat_obs, torch.from_numpy(action))
        deltas, _, _ = self.predict(inputs.to(self.input_mean.device))
        return deltas.mean(0).cpu().numpy().reshape(obs.shape)

    def predict_next(self, obs: Any, action: Any) -> np.ndarray:
        """The members' mean of the next observation, for one step or a batch."""
        return np.asarray(obs, np.float32) + self.predict_delta(obs, action)

    def inputs(self, obs: Tensor, actions: Tensor) -> Tensor:
        """The inputs, [n, features], from raw observations and the actions that the env took."""
        action_features = self._actions(actions.to(self.input_mean.device))
        obs_features = obs.reshape(len(obs), -1).to(action_features)
        return torch.cat([obs_features, action_features], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Each member's standardised delta and reward, and then the logit of termination.

        `inputs` is [members, n, features], so each member may get other steps.
        """
        values = (inputs - self.input_mean) / self.input_std
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer > 0:
                values = functional.silu(values)
            values = torch.baddbmm(bias, values, weight)
        return values

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's deltas, rewards and terminations, [members, n, ...], for [n, features]."""
        outputs = self(inputs.expand(self.members, -1, -1))
        targets = outputs[..., :-1] * self.target_std + self.target_mean
        deltas = targets[..., :-1]
        rewards = targets[..., -1]
        terminations = outputs[..., -1] > 0
        return deltas, rewards, terminations
