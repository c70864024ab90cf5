"""An ensemble that predicts the next observation, the reward and termination."""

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


class DynamicsModel(nn.Module):
    """Users call `predict_delta` and `predict_next`. All members run as one batched product."""

    input_mean: Tensor
    input_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(
        self, observation_space: Any, action_space: Space[Any], members: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.space, self._action_space, self.members = observation_space, action_space, members
        self._actions, size = Encoder(action_space, channels=()), math.prod(self.space.shape)
        widths = [size + self._actions.size, *hidden, size + 2]
        self.weights = nn.ParameterList(
            torch.randn(members, before, after) / math.sqrt(before)
            for before, after in pairwise(widths)
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, width) for width in widths[1:])
        self.biases[-1].data[..., -1] = -4  # Few steps end an episode.
        for name, width in (("input", widths[0]), ("target", size + 1)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_std", torch.ones(width))
        self.requires_grad_(False)  # The policy's optimiser leaves it alone.

    def predict_delta(self, obs: Any, action: Any) -> np.ndarray:
        """The members' mean of the next observation less `obs`, for one step or a batch."""
        obs, action = np.array(obs, np.float32), np.array(action)
        batch = obs.shape[: max(obs.ndim - len(self.space.shape), 0)]
        wanted = batch + self.space.shape, batch + (self._action_space.shape or ())
        if (obs.shape, action.shape) != wanted:
            raise InputError(
                f"obs and action have the shapes {obs.shape} and {action.shape}; give "
                f"{self.space.shape} and {self._action_space.shape}, or batches of them"
            )
        space, device = self._action_space, self.input_mean.device
        if isinstance(space, spaces.Box):
            action = action.clip(space.low, space.high)
        action = np.array(action, space.dtype).reshape(-1, *wanted[1][len(batch) :])
        flat = torch.from_numpy(obs).reshape(len(action), -1)
        delta, _, _ = self.predict(self.inputs(flat, torch.from_numpy(action)).to(device))
        return delta.mean(0).cpu().numpy().reshape(obs.shape)

    def predict_next(self, obs: Any, action: Any) -> np.ndarray:
        return np.asarray(obs, np.float32) + self.predict_delta(obs, action)

    def inputs(self, obs: Tensor, actions: Tensor) -> Tensor:
        """[n, features], from raw observations and actions as the environment took them."""
        features = self._actions(actions.to(self.input_mean.device))
        return torch.cat([obs.reshape(len(obs), -1).to(features), features], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """[members, n, features] to standardised deltas and reward, and termination's logit."""
        values = (inputs - self.input_mean) / self.input_std
        for at, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = torch.baddbmm(bias, functional.silu(values) if at else values, weight)
        return values

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's deltas, rewards and terminations, [members, n, ...]."""
        outputs = self(inputs.expand(self.members, -1, -1))
        targets = outputs[..., :-1] * self.target_std + self.target_mean
        return targets[..., :-1], targets[..., -1], outputs[..., -1] > 0
