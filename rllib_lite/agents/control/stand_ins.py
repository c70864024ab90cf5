"""Actors that take random actions or follow a user's rule. They use the policy for its spaces."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rllib_lite.agents.control.acting import Actor
from rllib_lite.agents.control.rules import CheckedRule, random_actions
from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.stand_ins import Rule, StandIn
from rllib_lite.policies.policy import Policy
from rllib_lite.spaces import is_nested


def stand_in_actor(stand_in: StandIn, policy: Policy, episodes: list[Episode | None]) -> Actor:
    """The caller keeps each lane's episode in `episodes`."""
    if isinstance(stand_in, Rule):
        return _RuleActor(policy, stand_in, episodes)
    return _RandomActor(policy)


class _StandInActor:
    width = 1

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def begin(self, rng: np.random.Generator | None) -> None:
        self._rng = rng

    def assess(self, notes: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Nothing is learned from these steps, so they need no probabilities."""
        return torch.zeros(len(actions)), torch.zeros(len(actions))

    def _joined(self, leaves: list[np.ndarray]) -> np.ndarray:
        """The leaves of each lane's action, in the form that the policy's distribution gives."""
        if is_nested(self._policy.action_space):
            rows = [leaf.reshape(len(leaf), -1) for leaf in leaves]
            return np.concatenate(rows, 1, dtype=np.float64)
        is_box = isinstance(self._policy.action_space, spaces.Box)
        return leaves[0].astype(np.float64 if is_box else np.int64)


class _RandomActor(_StandInActor):
    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        assert self._rng is not None
        masks = obs[-1] if self._policy.is_masked else None
        leaves = [
            random_actions(leaf.space, len(notes), self._rng, masks)
            for leaf in self._policy.action_tree.leaves
        ]
        return self._joined(leaves)


class _RuleActor(_StandInActor):
    def __init__(self, policy: Policy, rule: Rule, episodes: list[Episode | None]) -> None:
        super().__init__(policy)
        self._rule = CheckedRule(rule, policy.tree, policy.action_space)
        self._episodes = episodes

    def act(self, obs: list[np.ndarray], time: int, notes: np.ndarray) -> np.ndarray:
        actions = self._policy.distribution.blank(len(notes)).astype(np.float64)
        for lane, episode in enumerate(self._episodes):
            if episode:
                leaves = self._rule.act([leaf[lane] for leaf in obs])
                actions[lane] = self._joined([leaf[None] for leaf in leaves])[0]
        return actions
