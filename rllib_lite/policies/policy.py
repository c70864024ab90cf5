"""A policy: normalisation, a network and an action distribution, saved and loaded as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.config.schema import ModelConfig
from rllib_lite.errors import InputError
from rllib_lite.policies.distributions import distribution_for
from rllib_lite.policies.moments import RunningMoments
from rllib_lite.policies.networks import FullyConnectedNet
from rllib_lite.spaces import SpaceTree, space_from_json, space_to_json


class Policy(nn.Module):
    """Users call `act`. Inside the package, observations are a list of leaves, each [n, ...]."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: ModelConfig,
        critic: bool,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.tree = SpaceTree(observation_space)
        self._config, self._critic = config, critic
        self.distribution = distribution_for(action_space, config.initial_log_std)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = FullyConnectedNet(
                observation_space, self.distribution.size, config.hidden, config.activation, critic
            )
        self._normalized = {
            at: RunningMoments(leaf.space.shape)
            for at, leaf in enumerate(self.tree.leaves)
            if config.normalize_observations
            if isinstance(leaf.space, spaces.Box) and np.dtype(leaf.space.dtype).kind == "f"
        }
        self.normalizers = nn.ModuleDict({str(at): m for at, m in self._normalized.items()})

    def act(self, obs: Any, *, deterministic: bool = True) -> Any:
        """The action for one observation, as the environment takes it."""
        leaves = []
        for leaf in self.tree.leaves:
            value = np.array(leaf.pick(obs), leaf.space.dtype)
            if value.shape != leaf.space.shape:
                raise InputError(
                    f"{'.'.join(leaf.key('obs'))} has shape {value.shape}; "
                    f"act takes one observation, where it has shape {leaf.space.shape}"
                )
            leaves.append(torch.from_numpy(value[None]).to(next(self.parameters()).device))
        with torch.inference_mode():
            outputs = self(self.normalize(leaves)).cpu().numpy()
        noise = None if deterministic else self.distribution.noise(np.random.default_rng(), 1)
        action = self.distribution.for_env(self.distribution.choose(outputs, noise))[0]
        return int(action) if isinstance(self.action_space, spaces.Discrete) else action

    def normalize(self, obs: Sequence[Tensor]) -> list[Tensor]:
        moments = self._normalized
        return [moments[at](leaf) if at in moments else leaf for at, leaf in enumerate(obs)]

    def observe(self, obs: Sequence[Tensor]) -> None:
        """Add raw observations to the running moments."""
        for at, moments in self._normalized.items():
            moments.update(obs[at])

    def forward(self, normalized: Sequence[Tensor]) -> Tensor:
        """What the distribution takes, [n, size]."""
        return self.model(self.tree.unflatten(normalized)).float()

    def value(self, normalized: Sequence[Tensor]) -> Tensor:
        return self.model.value(self.tree.unflatten(normalized)).float()

    def blueprint(self) -> dict[str, Any]:
        """All that `from_blueprint` needs, as JSON."""
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "model": self._config.model_dump(mode="json"),
            "critic": self._critic,
        }

    @classmethod
    def from_blueprint(cls, blueprint: dict[str, Any]) -> Policy:
        return cls(
            space_from_json(blueprint["observation_space"]),
            space_from_json(blueprint["action_space"]),
            ModelConfig(**blueprint["model"]),
            blueprint["critic"],
        )
