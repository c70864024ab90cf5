"""The forward pass of one step, from NumPy observations to NumPy outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rllib_lite.policies.moments import LIMIT
from rllib_lite.policies.networks import is_plain
from rllib_lite.policies.policy import Policy

Forward = Callable[[list[np.ndarray]], np.ndarray]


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
        values = obs[0]
        for mean, std in moments:
            values = np.minimum(np.maximum((values - mean) / std, -LIMIT), LIMIT)
        values = values.reshape(len(values), -1).astype(np.float32, copy=False)
        for at, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            if at:
                activate(torch.from_numpy(values))
            values = values.dot(weight)
            values += bias
        return values

    return forward
