"""A policy: normalisation, a network and an action distribution, saved and loaded as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import SpaceTree, is_nested, space_from_json, space_to_json
from rllib_lite.config.schema import Config
from rllib_lite.config.sections.algorithms import Head
from rllib_lite.config.sections.model import DynamicsConfig, ModelConfig
from rllib_lite.errors import InputError
from rllib_lite.policies.distributions import ILLEGAL, Distribution, distribution_for
from rllib_lite.policies.dynamics import DynamicsModel
from rllib_lite.policies.encoders import AsFloats
from rllib_lite.policies.exploring import EpsilonGreedy, Squashed
from rllib_lite.policies.inputs import from_named_values, given_leaves
from rllib_lite.policies.moments import RunningMoments
from rllib_lite.policies.networks import build_model
from rllib_lite.policies.scaling import Scaling

_HEADS: dict[str, Callable[[Any], Distribution]] = {"squashed": Squashed, "values": EpsilonGreedy}
Columns = dict[str, list[str]]
"""For a policy that learned from a table, the columns of its `obs` and `action`, in order."""


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make what a model draws from torch on the CPU repeatable, and spare the caller's stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Policy(nn.Module):
    """Users call `act` and `reset`, and read `dynamics_model`.

    Inside the package, observations are a list of leaves. Each is [n, ...], or for `forward` of a
    recurrent policy [n, time, ...]. The action mask, if there is one, is the last leaf. A state is
    a list of tensors, each [n, ...].
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: ModelConfig,
        critic: bool,
        seed: int = 0,
        dynamics: DynamicsConfig | None = None,
        is_masked: bool = False,
        head: Head = "usual",
        scaling: Scaling | None = None,
        columns: Columns | None = None,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.is_masked, self.action_tree = is_masked, SpaceTree(action_space)
        self.tree = SpaceTree(observation_space, mask_length(action_space) if is_masked else 0)
        self.config, self.has_critic, self._dynamics = config, critic, dynamics
        self.head = head
        # A model of the user's gets whole numbers as they are, since it may look them up.
        self.scaling = scaling or Scaling("floats" if config.id else "all but images")
        to_bounds = self.scaling.actions == "to bounds"
        self.distribution = (
            _HEADS[head](action_space)
            if head in _HEADS
            else distribution_for(action_space, config.initial_log_std, to_bounds=to_bounds)
        )
        both = observation_space, action_space
        with seeded(seed):
            self.model = build_model(config, both, self.distribution.size, critic)
            self.dynamics_model = (
                DynamicsModel(*both, dynamics.members, dynamics.hidden) if dynamics else None
            )
        for module in self.model.modules():  # A user's model may hold our encoders too.
            if isinstance(module, AsFloats):
                module.from_bounds = self.scaling.bytes == "from bounds"
        self._state: list[Tensor] | None = None
        self.columns = columns or {}
        self._normalized = {
            at: RunningMoments(leaf.space.shape, self.scaling.variance_floor)
            for at, leaf in enumerate(self.tree.observed)
            if config.normalize_observations and self.scaling.standardises(leaf.space)
        }
        self.normalizers = nn.ModuleDict({str(at): m for at, m in self._normalized.items()})
        self.eval()  # Also while it learns: an update must see the policy that collected.

    @classmethod
    def for_run(
        cls,
        config: Config,
        both: tuple[Space[Any], Space[Any]],
        seed: int = 0,
        scaling: Scaling | None = None,
        columns: Columns | None = None,
    ) -> Policy:
        critic, is_masked = config.algorithm.has_critic, config.env.action_mask
        head = config.algorithm.head
        policy = cls(
            *both, config.model, critic, seed, config.dynamics, is_masked, head, scaling, columns
        )
        if policy.is_built_in_dense:
            with seeded(seed):
                policy.model.redraw()  # So that the first weights are the same on every CPU.
        return policy

    @property
    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """The observation space and the action space."""
        return self.observation_space, self.action_space

    @property
    def is_built_in_dense(self) -> bool:
        """Whether the network is the built-in one, with neither memory nor a CNN."""
        if self.config.id or self.config.memory:
            return False
        return not list(self.model.encoder.parameters())  # Only a CNN gives the encoder weights.

    def reset(self, rows: Any = None) -> None:
        """Forget the episode so far. Call it before each new one, if the policy is recurrent.

        `rows` names those of a batch whose episodes have ended, by positions or by booleans.
        """
        if rows is None:
            self._state = None
        elif self._state:
            self._state = [part.clone() for part in self._state]
            for kept, initial in zip(self._state, self.initial_state(), strict=True):
                kept[torch.as_tensor(np.arange(len(kept))[rows])] = initial.detach()

    def act(self, obs: Any, *, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, as the environment takes it.

        For a batch of observations it is a batch of actions, as a vector environment takes it.
        A policy that learned from a table also takes a mapping from its columns' names to values.
        """
        if self.columns and isinstance(obs, Mapping) and not is_nested(self.observation_space):
            obs = from_named_values(obs, self.columns["obs"], self.observation_space)
        given, is_batch = given_leaves(self.tree, self.action_space, obs, action_mask)
        count, device = len(given[0]), next(self.parameters()).device
        if self._state and len(self._state[0]) != count:
            raise InputError(
                f"the policy remembers {len(self._state[0])} episodes, and got {count} "
                "observations; call reset() first"
            )
        with torch.inference_mode():
            state = self._state or [torch.stack([part] * count) for part in self.initial_state()]
            found, self._state = self.step(
                [torch.from_numpy(own).to(device) for own in given], state
            )
        noise = None
        if not deterministic:
            noise = np.random.default_rng().random((count, self.distribution.noise_size))
        actions = self.distribution.for_env(self.distribution.choose(found.cpu().numpy(), noise))
        if not is_batch:
            return int(actions[0]) if isinstance(self.action_space, spaces.Discrete) else actions[0]
        if is_nested(self.action_space):
            parts = self.action_tree.leaves
            return self.action_tree.unflatten(
                [np.array([*map(one.pick, actions)]) for one in parts]
            )
        return actions

    def normalize(self, obs: Sequence[Tensor]) -> list[Tensor]:
        moments = self._normalized
        return [moments[at](leaf) if at in moments else leaf for at, leaf in enumerate(obs)]

    @property
    def lacks_statistics(self) -> bool:
        """Whether it standardises observations, and has yet to see any."""
        return any(not moments.count for moments in self._normalized.values())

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
        return self.masked(outputs.float(), normalized), list(after)

    def masked(self, outputs: Tensor, obs: Sequence[Tensor]) -> Tensor:
        """The network's outputs, with the actions ruled out that are not legal."""
        return outputs.masked_fill(~obs[-1], ILLEGAL) if self.is_masked else outputs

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
        if self.is_built_in_dense:
            model = self.model
            return model.critic(model.encoder(self.tree.unflatten(normalized)))[:, 0].float()
        self([leaf.clone() for leaf in normalized])  # A model may change its inputs.
        return self.last_values()

    def spec(self) -> dict[str, Any]:
        """All that `from_spec` needs, as JSON."""
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "model": self.config.model_dump(mode="json"),
            "critic": self.has_critic,
            "action_mask": self.is_masked,
            "head": self.head,
            "scaling": self.scaling._asdict(),
            "columns": self.columns,
            "dynamics": self._dynamics and self._dynamics.model_dump(mode="json"),
        }

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Policy:
        return cls(
            space_from_json(spec["observation_space"]),
            space_from_json(spec["action_space"]),
            ModelConfig(**spec["model"]),
            spec["critic"],
            dynamics=spec["dynamics"] and DynamicsConfig(**spec["dynamics"]),
            is_masked=spec["action_mask"],
            head=spec["head"],
            scaling=Scaling(**spec["scaling"]),
            columns=spec["columns"],
        )
