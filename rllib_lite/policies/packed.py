"""The built-in dense network, in the form that `kernels` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from rllib_lite.base.spaces import option_counts
from rllib_lite.kernels.layout import WeightLayout, aligned
from rllib_lite.policies.distributions import Categorical, Gaussian
from rllib_lite.policies.policy import Policy


class PackedNetwork:
    """`weights` is a copy of the policy's, as of the last `refresh`. The actor comes first."""

    def __init__(self, policy: Policy, *, with_critic: bool) -> None:
        self._policy, model, distribution = policy, policy.model, policy.distribution
        networks = [model.actor, *([model.critic] if with_critic and policy.has_critic else [])]
        layers: list[list[Any]] = [list(network)[::2] for network in networks]
        loose = [distribution.log_std] if type(distribution) is Gaussian else []
        self.parameters: list[Tensor] = [*loose, *nn.Sequential(*networks).parameters()]
        self.layout = WeightLayout(
            [layer.out_features for layer in layers[0][:-1]],
            model.encoder.size,
            [own[-1].out_features for own in layers],
            sum(map(len, loose)),
        )
        self.places, self.weights = self.layout.places(), aligned(self.layout.size)
        self.is_tanh = any(isinstance(layer, nn.Tanh) for layer in model.actor)
        self.starts = np.zeros(0, int)
        if isinstance(distribution, Categorical):
            self.starts = np.cumsum([0, *option_counts(policy.action_space)])
        self._unmasked = np.zeros((1, 0), bool)
        first, *others = policy.tree.observed
        self.is_flat = not others and not first.is_choice and first.space.dtype.kind == "f"
        """Whether the observation is its own features."""

    def refresh(self) -> None:
        self.weights[self.places] = np.concatenate(
            [own.detach().numpy().ravel() for own in self.parameters]
        )

    def features(self, normalized: Sequence[Tensor]) -> np.ndarray:
        policy, first = self._policy, normalized[0]
        found = first if self.is_flat else policy.model.encoder(policy.tree.unflatten(normalized))
        return np.ascontiguousarray(found.numpy().reshape(len(first), -1), np.float32)

    def masks(self, leaves: Sequence[Any]) -> np.ndarray:
        return np.ascontiguousarray(leaves[-1]) if self._policy.is_masked else self._unmasked
