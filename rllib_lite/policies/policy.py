"""A policy: normalisation, a network and an action distribution, saved and loaded as one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.config.schema import Config, DynamicsConfig, ModelConfig
from rllib_lite.errors import InputError
from rllib_lite.policies.distributions import Gaussian, distribution_for
from rllib_lite.policies.dynamics import DynamicsModel
from rllib_lite.policies.encoders import AsFloats
from rllib_lite.policies.moments import RunningMoments
from rllib_lite.policies.networks import build_model, is_plain
from rllib_lite.spaces import SpaceTree, space_from_json, space_to_json


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make what a model draws from torch on the CPU repeatable, and spare the caller's stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Policy(nn.Module):
    """Users call `act` and `reset`, and read `dynamics_model`.

    Inside the package, observations are a list of leaves. Each is [n, ...], or for `forward` of a
    recurrent policy [n, time, ...]. A state is a list of tensors, each [n, ...].
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: ModelConfig,
        critic: bool,
        seed: int = 0,
        dynamics: DynamicsConfig | None = None,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.tree = SpaceTree(observation_space)
        self._config, self.has_critic, self._dynamics = config, critic, dynamics
        self.distribution = distribution_for(action_space, config.initial_log_std)
        both = observation_space, action_space
        with seeded(seed):
            self.model = build_model(config, both, self.distribution.size, critic)
            self.dynamics_model = (
                DynamicsModel(*both, dynamics.members, dynamics.hidden) if dynamics else None
            )
        self.uses_bounds = True
        self._state: list[Tensor] | None = None
        self._normalized = {
            at: RunningMoments(leaf.space.shape)
            for at, leaf in enumerate(self.tree.leaves)
            if config.normalize_observations
            if isinstance(leaf.space, spaces.Box) and np.dtype(leaf.space.dtype).kind == "f"
        }
        self.normalizers = nn.ModuleDict({str(at): m for at, m in self._normalized.items()})
        self.eval()  # Also while it learns: an update must see the policy that collected.

    @classmethod
    def for_run(cls, config: Config, both: tuple[Space[Any], Space[Any]], seed: int = 0) -> Policy:
        return cls(*both, config.model, config.algorithm.has_critic, seed, config.dynamics)

    def ignore_bounds(self) -> None:
        """Act as checkpoints of format 1 do: bytes are divided by 255, and actions not scaled."""
        self.uses_bounds = False
        for part in self.modules():  # A user's model may hold our encoders.
            if isinstance(part, AsFloats | Gaussian):
                part.ignore_bounds()

    def reset(self) -> None:
        """Forget the episode so far. Call it before each new one, if the policy is recurrent."""
        self._state = None

    def act(self, obs: Any, *, deterministic: bool = True) -> Any:
        """The action for one observation, as the environment takes it."""
        leaves = []
        for leaf in self.tree.leaves:
            try:
                value = np.array(leaf.pick(obs), leaf.space.dtype)
            except (TypeError, ValueError, LookupError):
                raise InputError(
                    f"act takes one observation, where {leaf.name} is in "
                    f"{leaf.space}, and got {obs!r:.200}"
                ) from None
            if value.shape != leaf.space.shape:
                raise InputError(
                    f"{leaf.name} has shape {value.shape}; "
                    f"act takes one observation, where it has shape {leaf.space.shape}"
                )
            leaves.append(torch.from_numpy(value[None]).to(next(self.parameters()).device))
        with torch.inference_mode():
            state = self._state or [part[None] for part in self.initial_state()]
            found, self._state = self.step(leaves, state)
        outputs = found.cpu().numpy()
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

    def initial_state(self) -> list[Tensor]:
        """The state that an episode starts in, without a batch axis.

        It is empty unless the policy is recurrent.
        """
        return list(self.model.initial_state()) if hasattr(self.model, "initial_state") else []

    def forward(
        self, normalized: Sequence[Tensor], state: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """What the distribution takes, [..., size], and the next state."""
        outputs, after = self.model(self.tree.unflatten(normalized), list(state))
        return outputs.float(), list(after)

    def step(self, obs: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`forward` for one step of raw observations, whether the policy is recurrent or not."""
        if not state:
            return self(self.normalize(obs))
        outputs, after = self([leaf[:, None] for leaf in self.normalize(obs)], state)
        return outputs[:, 0], after

    def last_values(self) -> Tensor:
        """The critic's values of what the last `forward` was given."""
        return self.model.value_function().float()

    def values(self, normalized: Sequence[Tensor]) -> Tensor:
        """The critic's values, [n], for a policy that is not recurrent."""
        if is_plain(model := self.model):
            return model.critic(model.encoder(self.tree.unflatten(normalized)))[:, 0].float()
        self([leaf.clone() for leaf in normalized])  # A model may change its inputs.
        return self.last_values()

    def blueprint(self) -> dict[str, Any]:
        """All that `from_blueprint` needs, as JSON."""
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "model": self._config.model_dump(mode="json"),
            "critic": self.has_critic,
            "uses_bounds": self.uses_bounds,
            "dynamics": self._dynamics and self._dynamics.model_dump(mode="json"),
        }

    @classmethod
    def from_blueprint(cls, blueprint: dict[str, Any]) -> Policy:
        policy = cls(
            space_from_json(blueprint["observation_space"]),
            space_from_json(blueprint["action_space"]),
            ModelConfig(**blueprint["model"]),
            blueprint["critic"],
            dynamics=blueprint["dynamics"] and DynamicsConfig(**blueprint["dynamics"]),
        )
        if not blueprint.get("uses_bounds"):
            policy.ignore_bounds()
        return policy
