"""A control policy: normalisation, a network and an action distribution, saved and loaded as one.

Collectors and learners each hold one, and `rllib_lite.load_policy` gives one to the user.
"""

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
from rllib_lite.policies.inputs import checked_leaves, from_named_values
from rllib_lite.policies.moments import RunningMoments
from rllib_lite.policies.networks import build_model
from rllib_lite.policies.scaling import Scaling

_HEADS: dict[str, Callable[[Any], Distribution]] = {"squashed": Squashed, "values": EpsilonGreedy}
"""The distributions of off-policy algorithms. The head `usual` goes by the action space."""
Columns = dict[str, list[str]]
"""For a policy that learned from a table, the columns of its `obs` and `action`, in order."""


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make what a model draws from torch on the CPU repeatable, and spare the caller's stream."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Policy(nn.Module):
    """Chooses actions from observations. Users call `act` and `reset`, and read `dynamics_model`.

    Inside the package, observations are a list of leaves. Each is [n, ...], or for `forward` of a
    recurrent policy [n, time, ...]. The action mask, if there is one, is the last leaf. A state is
    a list of tensors, each [n, ...].

    Args:
        observation_space: The space of one observation.
        action_space: The space of one action.
        config: The run's `model` section.
        critic: Whether the model also estimates values.
        seed: The seed of the first weights.
        dynamics: The settings of the dynamics model, if the policy is to have one.
        is_masked: Whether each observation comes with a mask of the legal actions.
        head: The kind of action distribution that the algorithm needs.
        scaling: How observations and actions are scaled. The default is that of a new run.
        columns: The names of the inputs and outputs, if the policy learns from a table.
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
        self.observation_space = observation_space
        self.action_space = action_space
        self.config = config
        self.has_critic = critic
        self.is_masked = is_masked
        self.head = head
        self.columns = columns or {}
        self.action_tree = SpaceTree(action_space)
        self.tree = SpaceTree(observation_space, mask_length(action_space) if is_masked else 0)
        # A model of the user's gets whole numbers as they are, since it may look them up.
        self.scaling = scaling or Scaling("floats" if config.id else "all but images")
        self._dynamics = dynamics
        self._state: list[Tensor] | None = None

        self.distribution = self._new_distribution()
        self.dynamics_model: DynamicsModel | None
        with seeded(seed):
            self.model = build_model(config, self.spaces, self.distribution.size, critic)
            if dynamics:
                self.dynamics_model = DynamicsModel(observation_space, action_space, dynamics)
            else:
                self.dynamics_model = None
        for module in self.model.modules():  # A user's model may hold our encoders too.
            if isinstance(module, AsFloats):
                module.from_bounds = self.scaling.bytes == "from bounds"

        self._moments_by_leaf = {
            index: RunningMoments(leaf.space.shape, self.scaling.variance_floor)
            for index, leaf in enumerate(self.tree.observed)
            if config.normalize_observations and self.scaling.standardises(leaf.space)
        }
        # As submodules, the moments are saved and moved with the weights.
        self.normalizers = nn.ModuleDict(
            {str(index): moments for index, moments in self._moments_by_leaf.items()}
        )
        self.eval()  # Also while it learns: an update must see the policy that collected.

    def _new_distribution(self) -> Distribution:
        if self.head in _HEADS:
            return _HEADS[self.head](self.action_space)
        to_bounds = self.scaling.actions == "to bounds"
        return distribution_for(self.action_space, self.config.initial_log_std, to_bounds=to_bounds)

    @classmethod
    def for_run(
        cls,
        config: Config,
        env_spaces: tuple[Space[Any], Space[Any]],
        seed: int = 0,
        scaling: Scaling | None = None,
        columns: Columns | None = None,
        *,
        critic: bool | None = None,
        is_masked: bool | None = None,
    ) -> Policy:
        """A new policy for a run of `config`, on an observation space and an action space.

        `critic` and `is_masked` are as the config says, unless they are given.
        """
        observation_space, action_space = env_spaces
        policy = cls(
            observation_space,
            action_space,
            config.model,
            critic=config.algorithm.has_critic if critic is None else critic,
            seed=seed,
            dynamics=config.dynamics,
            is_masked=config.env.action_mask if is_masked is None else is_masked,
            head=config.algorithm.head,
            scaling=scaling,
            columns=columns,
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
            for part, initial in zip(self._state, self.initial_state(), strict=True):
                positions = np.arange(len(part))[rows]
                part[torch.as_tensor(positions)] = initial.detach()

    def act(self, obs: Any, *, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, as the environment takes it.

        For a batch of observations it is a batch of actions, as a vector environment takes it.
        A policy that learned from a table also takes a mapping from its columns' names to values.

        Args:
            obs: One observation, or a batch of them.
            deterministic: Whether to take the likeliest action. Otherwise one is sampled.
            action_mask: The legal actions, for a policy that was trained with `env.action_mask`.
                Not needed if the observation holds the mask.
        """
        if self.columns and isinstance(obs, Mapping) and not is_nested(self.observation_space):
            obs = from_named_values(obs, self.columns["obs"], self.observation_space)
        leaves, is_batch = checked_leaves(self.tree, self.action_space, obs, action_mask)
        outputs = self._step_and_remember(leaves)

        noise = None
        if not deterministic:
            noise = np.random.default_rng().random((len(leaves[0]), self.distribution.noise_size))
        actions = self.distribution.for_env(self.distribution.choose(outputs, noise))

        if not is_batch:
            return int(actions[0]) if isinstance(self.action_space, spaces.Discrete) else actions[0]
        if not is_nested(self.action_space):
            return actions
        # A vector environment takes one dict or tuple, with an array for each leaf.
        action_leaves = []
        for leaf in self.action_tree.leaves:
            action_leaves.append(np.array([leaf.pick(action) for action in actions]))
        return self.action_tree.unflatten(action_leaves)

    def _step_and_remember(self, leaves: list[np.ndarray]) -> np.ndarray:
        """The network's outputs for `act`. The recurrent state is kept for the next call."""
        count = len(leaves[0])
        device = next(self.parameters()).device
        if self._state and len(self._state[0]) != count:
            raise InputError(
                f"the policy remembers {len(self._state[0])} episodes, and got {count} "
                "observations; call reset() first"
            )
        with torch.inference_mode():
            state = self._state or [torch.stack([part] * count) for part in self.initial_state()]
            obs = [torch.from_numpy(leaf).to(device) for leaf in leaves]
            outputs, self._state = self.step(obs, state)
        return outputs.cpu().numpy()

    def normalize(self, obs: Sequence[Tensor]) -> list[Tensor]:
        """Standardise the leaves that have running moments. The others stay as they are."""
        moments = self._moments_by_leaf
        return [
            moments[index](leaf) if index in moments else leaf for index, leaf in enumerate(obs)
        ]

    @property
    def lacks_statistics(self) -> bool:
        """Whether the policy standardises observations, and has yet to see any."""
        return any(not moments.count for moments in self._moments_by_leaf.values())

    def observe(self, obs: Sequence[Tensor]) -> None:
        """Add raw observations to the running moments."""
        for index, moments in self._moments_by_leaf.items():
            moments.update(obs[index])

    def initial_state(self) -> list[Tensor]:
        """The state that an episode starts in, without a batch axis.

        It is empty unless the policy is recurrent.
        """
        return list(self.model.initial_state()) if hasattr(self.model, "initial_state") else []

    def forward(
        self, normalized: Sequence[Tensor], state: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs that the distribution takes, [..., size], and the next state."""
        outputs, next_state = self.model(self.tree.unflatten(normalized), list(state))
        return self.masked(outputs.float(), normalized), list(next_state)

    def masked(self, outputs: Tensor, obs: Sequence[Tensor]) -> Tensor:
        """The network's outputs, with the actions ruled out that are not legal."""
        return outputs.masked_fill(~obs[-1], ILLEGAL) if self.is_masked else outputs

    def step(self, obs: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`forward` for one step of raw observations, whether the policy is recurrent or not."""
        if not state:
            return self(self.normalize(obs))
        with_time_axis = [leaf[:, None] for leaf in self.normalize(obs)]
        outputs, next_state = self(with_time_axis, state)
        return outputs[:, 0], next_state

    def values_of_last_forward(self) -> Tensor:
        """The critic's values of what the last `forward` was given."""
        return self.model.value_function().float()

    def values(self, normalized: Sequence[Tensor]) -> Tensor:
        """The critic's values, [n], for a policy that is not recurrent."""
        if self.is_built_in_dense:
            features = self.model.encoder(self.tree.unflatten(normalized))
            return self.model.critic(features)[:, 0].float()
        self([leaf.clone() for leaf in normalized])  # A model may change its inputs.
        return self.values_of_last_forward()

    def spec(self) -> dict[str, Any]:
        """The policy spec: all that `from_spec` needs to build this policy again, as JSON."""
        return {
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
            "model": self.config.model_dump(mode="json"),
            "critic": self.has_critic,
            "action_mask": self.is_masked,
            "head": self.head,
            "scaling": self.scaling._asdict(),
            "columns": self.columns,
            "dynamics": self._dynamics.model_dump(mode="json") if self._dynamics else None,
        }

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Policy:
        """The policy that `spec` describes, with new weights that the caller then replaces."""
        return cls(
            space_from_json(spec["observation_space"]),
            space_from_json(spec["action_space"]),
            ModelConfig(**spec["model"]),
            spec["critic"],
            dynamics=DynamicsConfig(**spec["dynamics"]) if spec["dynamics"] else None,
            is_masked=spec["action_mask"],
            head=spec["head"],
            scaling=Scaling(**spec["scaling"]),
            columns=spec["columns"],
        )
