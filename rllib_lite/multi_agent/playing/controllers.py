"""Controllers: what chooses the actions of some agents, in all environments at once.

A controller is a network, random actions or a user's function. Its noise derives from the episode,
the agent and the step, so an action never depends on which other turns are decided beside it.
"""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rllib_lite.agents.stand_ins import Rule
from rllib_lite.base.seeds import derive_seed
from rllib_lite.base.spaces import Spaces, is_maskable
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.playing.acting import Actor, PlainActor, Positions
from rllib_lite.control.playing.stand_ins import RandomActor, joined_actions
from rllib_lite.control.rules import CheckedRule
from rllib_lite.errors import InputError
from rllib_lite.fast_paths import Method
from rllib_lite.multi_agent.games.base import Leaves, Turn, all_legal
from rllib_lite.policies.policy import Policy


class Request(NamedTuple):
    """A turn that awaits an action."""

    turn: Turn
    noise_id: int
    """A number for the agent in its episode, from which its noise derives."""
    step: int
    """How many actions the agent has taken in the episode."""
    memory: np.ndarray | None
    """The agent's recurrent state as one vector, or None before its first action."""


@dataclass(slots=True)
class Choice:
    """The action for one `Request`."""

    action: np.ndarray
    """As the policy's distribution gives it, and a batch stores it."""
    env_action: Any
    """As the environment takes it."""
    log_prob: float = 0.0
    entropy: float = 0.0
    memory_before: np.ndarray | None = None
    memory_after: np.ndarray | None = None


class Controller(Protocol):
    """Chooses actions for agents that all have the same spaces."""

    def begin(self, noise_key: int | None) -> None:
        """Prepare to act with the present weights, and greedily if there is no `noise_key`."""

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        """An action for each of the `requests`."""


def blank_policy(spaces: Spaces) -> Policy:
    """A policy without hidden layers, which serves only to convert observations and actions."""
    observation_space, action_space = spaces
    model = ModelConfig(hidden=(), channels=(), normalize_observations=False)
    is_masked = is_maskable(action_space)
    return Policy(observation_space, action_space, model, critic=False, is_masked=is_masked)


def env_actions(policy: Policy, actions: np.ndarray) -> list[Any]:
    """Each of `actions` as the environment takes it. A Discrete one becomes a plain int."""
    converted = policy.distribution.for_env(actions)
    if isinstance(policy.action_space, Discrete):
        return converted.tolist()
    if isinstance(policy.action_space, Box):  # One of shape () would else be a NumPy scalar.
        return list(map(np.asarray, converted))
    return list(converted)


def stacked(policy: Policy, observations: Sequence[Leaves], masks: Sequence[Any]) -> Leaves:
    """The leaves that `policy` takes, each [observations, ...]. A mask of None allows all."""
    leaves = [
        np.array([obs[index] for obs in observations], leaf.space.dtype).reshape(
            len(observations), *leaf.space.shape
        )
        for index, leaf in enumerate(policy.tree.observed)
    ]
    if policy.is_masked:
        legal = all_legal(policy.action_space)
        filled = [legal if mask is None else mask for mask in masks]
        leaves.append(np.array(filled, bool).reshape(len(filled), len(legal)))
    return leaves


def memory_size(policy: Policy) -> int:
    """How many numbers the recurrent state of `policy` has."""
    return sum(part.numel() for part in policy.initial_state())


def split_memory(policy: Policy, memories: np.ndarray) -> list[np.ndarray]:
    """Recurrent states, given as [n, numbers], in the parts and shapes that `policy` takes."""
    parts = []
    start = 0
    for initial in policy.initial_state():
        stop = start + initial.numel()
        part = memories[:, start:stop].reshape(len(memories), *initial.shape)
        parts.append(part.astype(initial.numpy(force=True).dtype))
        start = stop
    return parts


class ActorController:
    """Lets one of the actors of `control/playing` choose: a network's, or that of random actions.

    Args:
        policy: The network. Random actions use only its spaces.
        method: What computes the network, or None for random actions.
    """

    def __init__(self, policy: Policy, method: Method | None) -> None:
        self._policy = policy
        self._positions = Positions(np.zeros(0, int), np.zeros(0, int))
        self._state: list[np.ndarray] = []
        """The recurrent states of the present requests, which the actor advances in place."""
        self._actor = self._new_actor(method)
        self._initial_memory: np.ndarray | None = None

    def begin(self, noise_key: int | None) -> None:
        """Prepare to act with the present weights, and greedily if there is no `noise_key`."""
        self._actor.begin(noise_key)
        parts = [part.numpy(force=True)[None] for part in self._policy.initial_state()]
        self._initial_memory = _joined_memory(parts)[0] if parts else None

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        """An action for each of the `requests`, from one pass of the network."""
        obs = _observations(self._policy, requests)
        self._positions.episode_ids = np.array([request.noise_id for request in requests])
        self._positions.start_times = -np.array([request.step for request in requests])
        memories = self._recall(requests)

        notes = np.zeros((len(requests), self._actor.width), np.float32)
        actions = self._actor.act(obs, 0, notes)
        log_probs, entropies = self._actor.assess(torch.from_numpy(notes), torch.tensor(actions))
        for_env = env_actions(self._policy, actions)
        choices = list(map(Choice, actions, for_env, log_probs.tolist(), entropies.tolist()))

        if memories is not None:
            next_memories = _joined_memory(self._state)
            for choice, before, after in zip(choices, memories, next_memories, strict=True):
                choice.memory_before = before
                choice.memory_after = after
        return choices

    def _recall(self, requests: Sequence[Request]) -> np.ndarray | None:
        """Give the actor the recurrent states of `requests`, and return them as [n, numbers]."""
        initial = self._initial_memory
        if initial is None:
            return None
        # A state that was saved with an open episode has been padded.
        rows = [
            initial if each.memory is None else each.memory[: len(initial)] for each in requests
        ]
        memories = np.array(rows)
        self._state[:] = split_memory(self._policy, memories)
        return memories

    def _new_actor(self, method: Method | None) -> Actor:
        if method is None:
            return RandomActor(self._policy, self._positions)
        if method == Method.KERNELS:
            # Imports Numba, which the plain path does without.
            from rllib_lite.control.playing.compiled_acting import compiled_actor

            return compiled_actor(self._policy, self._positions)
        return PlainActor(self._policy, self._positions, self._state)


class RuleController:
    """Asks a user's function for each action. It may take `agent` and `action_mask` too."""

    def __init__(self, rule: Rule, spaces: Spaces) -> None:
        self._policy = blank_policy(spaces)
        self._rule = CheckedRule(rule, self._policy.tree, self._policy.action_space)
        self._noise_key = 0

    def begin(self, noise_key: int | None) -> None:
        """Prepare to act. What the function draws at random derives from `noise_key`."""
        self._noise_key = noise_key or 0

    def choose(self, requests: Sequence[Request]) -> list[Choice]:
        """The function's action for each of the `requests`."""
        obs = _observations(self._policy, requests)
        rows = []
        with _global_generators_kept():
            for index, request in enumerate(requests):
                seed = derive_seed(self._noise_key, "rule", request.noise_id, request.step)
                random.seed(seed)
                np.random.seed(seed % 2**32)
                leaves = self._rule.act([leaf[index] for leaf in obs], request.turn.agent)
                rows.append(joined_actions(self._policy, [leaf[None] for leaf in leaves]))
        actions = np.concatenate(rows)
        return list(map(Choice, actions, env_actions(self._policy, actions)))


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _observations(policy: Policy, requests: Sequence[Request]) -> Leaves:
    turns = [request.turn for request in requests]
    if not policy.is_masked:
        for turn in turns:
            if turn.mask is not None:
                raise InputError(
                    f"{turn.agent} has got an action mask, but had none in the trial before the "
                    "run, so its policy takes none; set env.action_mask=true"
                )
    return stacked(policy, [turn.obs for turn in turns], [turn.mask for turn in turns])


def _joined_memory(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The inverse of `split_memory`."""
    rows = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
    return np.concatenate(rows, 1, dtype=np.float64)
