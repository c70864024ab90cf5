"""The built-in dense network, with all its weights in the one flat array that `kernels` takes.

The compiled actors and the compiled updates both read a policy through this.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from rllib_lite.base.spaces import option_counts
from rllib_lite.kernels.layout import WeightLayout, aligned
from rllib_lite.policies.distributions import Categorical, Gaussian
from rllib_lite.policies.networks import linear_layers
from rllib_lite.policies.policy import Policy


class PackedNetwork:
    """A copy of a policy's weights, and the facts about its network that the kernels need.

    The actor comes first. The critic follows if `with_critic` is set and the policy has one.

    Attributes:
        parameters: The torch parameters: a Gaussian's log standard deviation, then the layers'.
        weights: Their values as of the last `refresh`, arranged by `layout`.
        places: For each number of `parameters`, in order, its index in `weights`.
        is_tanh: Whether the activation is tanh, and not ReLU.
        starts: For categorical actions, the output at which each entry's options start, and last
            the number of outputs. Empty for other actions.
        is_flat: Whether the observation is one Box of floats, and so is its own features.
    """

    def __init__(self, policy: Policy, *, with_critic: bool) -> None:
        self._policy = policy
        model = policy.model
        distribution = policy.distribution
        networks = [model.actor]
        if with_critic and policy.has_critic:
            networks.append(model.critic)
        outside_layers = [distribution.log_std] if type(distribution) is Gaussian else []
        self.parameters: list[Tensor] = [*outside_layers, *nn.Sequential(*networks).parameters()]

        hidden_widths = [layer.out_features for layer in linear_layers(model.actor)[:-1]]
        output_sizes = [linear_layers(network)[-1].out_features for network in networks]
        outside_size = sum(len(parameter) for parameter in outside_layers)
        self.layout = WeightLayout(hidden_widths, model.encoder.size, output_sizes, outside_size)
        self.places = self.layout.places()
        self.weights = aligned(self.layout.size)

        self.is_tanh = any(isinstance(layer, nn.Tanh) for layer in model.actor)
        self.starts = np.zeros(0, int)
        if isinstance(distribution, Categorical):
            self.starts = np.cumsum([0, *option_counts(policy.action_space)])
        self._unmasked = np.zeros((1, 0), bool)
        first_leaf, *other_leaves = policy.tree.observed
        holds_floats = not first_leaf.is_choice and first_leaf.space.dtype.kind == "f"
        self.is_flat = holds_floats and not other_leaves

    def refresh(self) -> None:
        """Copy the policy's present weights into `weights`."""
        flat_parameters = [parameter.detach().numpy().ravel() for parameter in self.parameters]
        self.weights[self.places] = np.concatenate(flat_parameters)

    def features(self, normalized: Sequence[Tensor]) -> np.ndarray:
        """The first layer's inputs, [n, features], from the leaves of normalised observations."""
        policy = self._policy
        first_leaf = normalized[0]
        if self.is_flat:
            features = first_leaf
        else:
            features = policy.model.encoder(policy.tree.unflatten(normalized))
        return np.ascontiguousarray(features.numpy().reshape(len(first_leaf), -1), np.float32)

    def masks(self, leaves: Sequence[Any]) -> np.ndarray:
        """The action masks among `leaves`, or an array without columns if the policy has none."""
        return np.ascontiguousarray(leaves[-1]) if self._policy.is_masked else self._unmasked
