"""Actors that play in a policy's place: with random actions, or by a user's rule.

Their scores are the references that a policy's score is compared with. They use the policy only
for its spaces, and for the form in which its distribution gives actions.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.stand_ins import Rule, StandIn
from rllib_lite.base.spaces import finite_bounds, is_nested, option_counts
from rllib_lite.control.playing.acting import Actor, Positions
from rllib_lite.control.rules import CheckedRule
from rllib_lite.policies.noise import standard_normal, weighted_choice
from rllib_lite.policies.policy import Policy

_NOISE_PER_ENTRY = 2
"""Uniform numbers for each entry of a random action. A normal number takes two."""


def stand_in_actor(
    stand_in: StandIn, policy: Policy, positions: Positions, episodes: list[Episode | None]
) -> Actor:
    """The actor for `stand_in`. The player keeps `positions` and `episodes` up to date, by slot."""
    if isinstance(stand_in, Rule):
        return _RuleActor(policy, stand_in, episodes)
    return RandomActor(policy, positions)


class _StandInActor:
    """What both stand-ins share of the `Actor` protocol."""

    width = 1

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def begin(self, noise_key: int | None) -> None:
        """Start a batch. Random actions derive from `noise_key`."""
        self._noise_key = noise_key

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Nothing is learned from these steps, so they need no probabilities."""
        return torch.zeros(len(actions)), torch.zeros(len(actions))


def joined_actions(policy: Policy, leaves: list[np.ndarray]) -> np.ndarray:
    """The `leaves` of some actions, in the form that the policy's distribution gives."""
    if is_nested(policy.action_space):
        rows = [leaf.reshape(len(leaf), -1) for leaf in leaves]
        return np.concatenate(rows, 1, dtype=np.float64)
    is_box = isinstance(policy.action_space, spaces.Box)
    return leaves[0].astype(np.float64 if is_box else np.int64)


class RandomActor(_StandInActor):
    """Takes random legal actions, which depend only on the noise key, the episode and the step."""

    def __init__(self, policy: Policy, positions: Positions) -> None:
        super().__init__(policy)
        self._positions = positions
        self._spaces = [leaf.space for leaf in policy.action_tree.leaves]
        noise_sizes = [_NOISE_PER_ENTRY * math.prod(space.shape) for space in self._spaces]
        self._noise_ends = np.cumsum(noise_sizes)

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """A random action for each slot."""
        assert self._noise_key is not None
        masks = obs[-1] if self._policy.is_masked else None
        noise = self._positions.noise(self._noise_key, time, self._noise_ends[-1])
        noise_by_leaf = np.split(noise, self._noise_ends[:-1], axis=1)
        leaves = [
            _random_actions(space, leaf_noise, masks).reshape(len(noise), *space.shape)
            for space, leaf_noise in zip(self._spaces, noise_by_leaf, strict=True)
        ]
        return joined_actions(self._policy, leaves)


def _random_actions(space: Any, noise: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """A legal action for each row of `noise`, as [rows, entries]. `masks` is [rows, options]."""
    if isinstance(space, spaces.Box):
        return _random_in_box(space, noise)
    uniform = noise[:, ::_NOISE_PER_ENTRY]
    if isinstance(space, spaces.MultiBinary):
        return uniform < 0.5
    counts = option_counts(space)
    if masks is None:
        masks = np.ones((len(noise), sum(counts)), bool)
    masks_by_entry = np.split(masks, np.cumsum(counts)[:-1], axis=1)
    picks = [weighted_choice(mask, uniform[:, entry]) for entry, mask in enumerate(masks_by_entry)]
    return np.stack(picks, axis=1) + np.ravel(space.start)


def _random_in_box(box: spaces.Box, noise: np.ndarray) -> np.ndarray:
    """A random action in `box` for each row of `noise`.

    An entry with two bounds is uniform between them. One with a single bound is a standard
    normal's size away from it, and one with none is standard normal.
    """
    has_low, has_high = finite_bounds(box)
    low = np.where(has_low, box.low.ravel(), 0).astype(np.float64)
    high = np.where(has_high, box.high.ravel(), 0).astype(np.float64)
    uniform = noise[:, ::_NOISE_PER_ENTRY]
    if np.dtype(box.dtype).kind == "f":
        between = low + uniform * (high - low)
    else:
        between = np.floor(low + uniform * (high - low + 1))
    normal = standard_normal(noise)
    return np.select(
        [has_low & has_high, has_low, has_high],
        [between, low + np.abs(normal), high - np.abs(normal)],
        normal,
    )


class _RuleActor(_StandInActor):
    """Asks a user's rule for each action."""

    def __init__(self, policy: Policy, rule: Rule, episodes: list[Episode | None]) -> None:
        super().__init__(policy)
        self._rule = CheckedRule(rule, policy.tree, policy.action_space)
        self._episodes = episodes

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        """The rule's action for each slot that has an episode, and any valid one for the others."""
        actions = self._policy.distribution.blank(len(notes)).astype(np.float64)
        for slot, episode in enumerate(self._episodes):
            if episode:
                leaves = self._rule.act([leaf[slot] for leaf in obs])
                actions[slot] = joined_actions(self._policy, [leaf[None] for leaf in leaves])[0]
        return actions
