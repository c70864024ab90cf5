"""The forward pass of one step, from NumPy observations to NumPy outputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rllib_lite.policies.moments import LIMIT
from rllib_lite.policies.networks import FullyConnectedNet
from rllib_lite.policies.policy import Policy

Forward = Callable[[list[np.ndarray]], np.ndarray]


def forward_for(policy: Policy) -> Forward:
    """Good until the policy's weights change."""
    space = policy.observation_space
    floats = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"
    return (
        numpy_forward(policy)
        if floats and type(policy.model) is FullyConnectedNet
        else torch_forward(policy)
    )


def torch_forward(policy: Policy) -> Forward:
    return lambda obs: policy(policy.normalize([torch.from_numpy(leaf) for leaf in obs])).numpy()


def numpy_forward(policy: Policy) -> Forward:
    """The fast path, for the built-in network on one Box: at this size, calls are the cost."""
    layers: list[Any] = list(policy.model.actor)
    linears = [
        (one.weight.detach().numpy().T.copy(), one.bias.detach().numpy()) for one in layers[::2]
    ]
    is_tanh = any(isinstance(layer, nn.Tanh) for layer in layers)
    normalizers: list[Any] = list(policy.normalizers.values())
    moments = [(one.mean.numpy(), one.std.numpy()) for one in normalizers]

    def forward(obs: list[np.ndarray]) -> np.ndarray:
        values = obs[0]
        for mean, std in moments:
            values = np.minimum(np.maximum((values - mean) / std, -LIMIT), LIMIT)
        values = values.reshape(len(values), -1).astype(np.float32, copy=False)
        for at, (weight, bias) in enumerate(linears):
            if at:
                values = (
                    np.tanh(values, out=values) if is_tanh else np.maximum(values, 0, out=values)
                )
            values = values.dot(weight)
            values += bias
        return values

    return forward
