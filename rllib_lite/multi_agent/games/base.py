"""`Game`: one PettingZoo environment, as turns to be taken and what comes of them.

It checks and copies all that the environment returns. Its subclasses speak PettingZoo's two APIs.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rllib_lite.base.masks import MASK, flat_mask
from rllib_lite.base.spaces import (
    Leaf,
    Spaces,
    SpaceTree,
    check_action_space,
    is_maskable,
    option_counts,
)
from rllib_lite.envs.contract import ContractViolation, Info, number, observed
from rllib_lite.envs.factory import env_error
from rllib_lite.envs.slots import episode_name
from rllib_lite.errors import FAILURES, EnvError, Error, InputError

MOST_AGENTS = 4096
DONE_AGENTS_FIRST = "end step with self._deads_step_first(), so that done agents move next"
"""The advice for an AEC environment that gives turns to done agents at the wrong time."""
Leaves = list[np.ndarray]
"""An observation, as one array for each leaf of its space."""


class Turn(NamedTuple):
    """An agent that is to act now."""

    agent: str
    obs: Leaves
    mask: np.ndarray | None
    """The legal actions, if the environment says which they are."""


class Departure(NamedTuple):
    """An agent whose part in the episode has ended."""

    agent: str
    is_terminated: bool
    """Whether the agent has reached a terminal state, as against being truncated."""
    obs: Leaves | None
    """The agent's last observation, if the environment gave one."""
    info: Info


class Outcome(NamedTuple):
    """What a reset or a step has brought about."""

    rewards: dict[str, float]
    departures: list[Departure]


class Game:
    """Plays one episode at a time. Agents go by their ids as text.

    Args:
        env: The PettingZoo environment.
        time_limit: The steps after which all agents are truncated, as part of the task.
        cut_off: The steps after which they are truncated only so that an episode ends.
    """

    is_turn_based = False
    """Whether the agents see each other's moves before they make their own."""
    is_on_trial = False
    """Whether to make the checks that would slow a run down."""

    def __init__(self, env: Any, time_limit: int | None, cut_off: int | None) -> None:
        self.env = env
        self._time_limit = time_limit or math.inf
        self._cut_off = cut_off or math.inf
        self._ids = _ids_by_name(env)
        self._names = {agent_id: name for name, agent_id in self._ids.items()}
        self.spaces = {name: _spaces_of(env, agent_id) for name, agent_id in self._ids.items()}
        """The observation space and the action space of each agent that may ever take part."""
        self._leaves = {name: SpaceTree(obs).observed for name, (obs, _) in self.spaces.items()}

        self.turns: list[Turn] = []
        """Who is to act in the next step."""
        self.time = 0
        """The steps of this episode so far. In a turn-based game, each move is one."""
        self.is_over = True
        self.is_cut_off = False
        self._episode_name = ""

    @property
    def agents(self) -> list[str]:
        """The agents that are in the episode now."""
        listed = set(self.env.agents)
        return [name for agent_id, name in self._names.items() if agent_id in listed]

    def reset(self, seed: int) -> Outcome:
        """Begin an episode."""
        self._episode_name = episode_name(seed, None)
        self.time = 0
        self.is_over = False
        self.is_cut_off = False
        with self._calling("reset"):
            outcome = self._reset(seed)
            if not self.turns:
                raise ContractViolation("left no agent to act; put the first ones in self.agents")
        return outcome

    def step(self, actions: Sequence[Any]) -> Outcome:
        """Take one of `actions` for each of the `turns`."""
        self.time += 1
        with self._calling("step"):
            outcome = self._step(actions)
            if not self.is_over and self.time >= min(self._time_limit, self._cut_off):
                self.is_cut_off = self.time < self._time_limit
                outcome.departures.extend(self._truncate_all())
                self.turns = []
                self.is_over = True
        return outcome

    def state(self, leaves: Sequence[Leaf]) -> Leaves:
        """What the environment's `state()` returns, as the `leaves` of its space."""
        with self._calling("state"):
            return _checked_copy(leaves, self.env.state())

    def all_observations(self) -> Leaves:
        """The leaves of every agent's observation in turn, with zeros for one that is absent."""
        with self._calling("observe"):
            present = self._present_observations()
        joined = []
        for agent, leaves in self._leaves.items():
            joined += present.get(agent) or [leaf.empty() for leaf in leaves]
        return joined

    def close(self) -> None:
        """Close the environment."""
        self.env.close()

    def _reset(self, seed: int) -> Outcome:
        """Reset the environment, and set `turns`."""
        raise NotImplementedError

    def _step(self, actions: Sequence[Any]) -> Outcome:
        """Step the environment, and set `turns` and `is_over`."""
        raise NotImplementedError

    def _truncate_all(self) -> list[Departure]:
        """The departures of all agents that are still in the episode."""
        raise NotImplementedError

    def _present_observations(self) -> dict[str, Leaves]:
        """What each agent sees that is in the episode, or has only just left it."""
        raise NotImplementedError

    def _name(self, agent_id: Any) -> str:
        if agent_id not in self._names:
            raise ContractViolation(
                f"named the agent {agent_id!r:.80}, which is not in possible_agents; list there "
                "all that may ever take part"
            )
        return self._names[agent_id]

    def _info(self, agent_id: Any, infos: Mapping[Any, Any]) -> Info:
        info = infos.get(agent_id) or {}
        if not isinstance(info, Mapping):
            raise ContractViolation(f"gave {agent_id} the info {info!r:.80}; give a dict")
        return info

    def _observation(self, agent: str, obs: object) -> Leaves:
        try:
            return _checked_copy(self._leaves[agent], obs)
        except ContractViolation as breach:
            raise ContractViolation(f"{breach} for {agent}") from None

    def _turn(self, agent: str, obs: Any, info: Info) -> Turn:
        """The turn of `agent`, with the action mask that its observation or its `info` holds."""
        leaves = self._observation(agent, obs)
        _, action_space = self.spaces[agent]
        raw_mask = obs.get(MASK) if isinstance(obs, Mapping) else None
        if raw_mask is None:
            raw_mask = info.get(MASK)
        if raw_mask is None or not is_maskable(action_space):
            return Turn(agent, leaves, None)
        try:
            return Turn(agent, leaves, flat_mask(raw_mask, action_space))
        except ValueError as error:
            raise ContractViolation(f"gave {agent} {error}") from None

    def _rewards(self, by_id: Mapping[Any, Any]) -> dict[str, float]:
        rewards = {}
        for agent_id, value in by_id.items():
            agent = self._name(agent_id)
            reward = number(f"agent {agent} the reward", value)
            if not math.isfinite(reward):
                raise _NotFinite(f"{agent} the reward {reward}")
            rewards[agent] = reward
        return rewards

    @contextlib.contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        """Turn a failure in or after a call of the environment into an error that says where."""
        name = self._episode_name
        try:
            yield
        except ContractViolation as breach:
            raise breach.in_episode(method, name, self.time) from None
        except _NotFinite as error:
            raise EnvError(
                f"the environment's {method} gave {error}, which holds NaN or infinity. That was "
                f"after {self.time} steps of the episode with {name}"
            ) from None
        except Error:
            raise
        except FAILURES as error:
            raise env_error(f"running {method}() in the episode with {name}", error) from error


class _NotFinite(Exception):
    """NaN or infinity, which unlike a breach of the contract may be gone on a retry."""


def _checked_copy(leaves: Sequence[Leaf], value: object) -> Leaves:
    """The `leaves` of `value` as new arrays, since an environment may write to its own again."""
    arrays = []
    for leaf in leaves:
        array = observed(leaf, value).astype(leaf.space.dtype)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise _NotFinite(f"the {leaf.name} {np.array2string(array, threshold=16)}")
        arrays.append(array)
    return arrays


def _ids_by_name(env: Any) -> dict[str, Any]:
    agent_ids = list(getattr(env, "possible_agents", ()))
    if not agent_ids:
        raise InputError(
            "the environment has no possible_agents; in __init__, list there all agents that may "
            "ever take part"
        )
    if len(agent_ids) > MOST_AGENTS:
        raise InputError(
            f"the environment has {len(agent_ids):,} possible_agents; give at most {MOST_AGENTS:,}"
        )
    ids = {str(agent_id): agent_id for agent_id in agent_ids}
    if len(ids) < len(agent_ids):
        raise InputError(f"possible_agents is {agent_ids!r:.200}; give each a name of its own")
    return ids


def _spaces_of(env: Any, agent_id: Any) -> Spaces:
    try:
        observation_space = env.observation_space(agent_id)
        action_space = env.action_space(agent_id)
    except (AttributeError, LookupError, TypeError) as error:
        raise InputError(
            f"the environment has no spaces for {agent_id} ({error!r}); give it the methods "
            "observation_space(agent) and action_space(agent)"
        ) from None
    try:
        SpaceTree(observation_space)
        check_action_space(action_space)
    except InputError as error:
        raise InputError(f"for {agent_id}, {error}") from None
    return observation_space, action_space


def done_agents(aec_env: Any) -> list[Any]:
    """The ids of the agents that are terminated or truncated, and have not been removed yet."""
    terminations: Mapping[Any, bool] = aec_env.terminations
    truncations: Mapping[Any, bool] = aec_env.truncations
    return [each for each in aec_env.agents if terminations.get(each) or truncations.get(each)]


def all_legal(action_space: Space[Any]) -> np.ndarray:
    """The action mask that rules nothing out."""
    return np.ones(sum(option_counts(action_space)), bool)
