"""Environments side by side, each in a slot that is reset on its own with a seed of its own.

Nothing here resets by itself, so no transition is ever invented across the end of an episode.
"""

from typing import Protocol

import numpy as np

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import SpaceTree
from rllib_lite.envs.contract import (
    PLAIN_NUMBERS,
    ContractViolation,
    Info,
    number,
    observed,
    unpacked,
)
from rllib_lite.envs.factory import EnvFactory, env_error
from rllib_lite.envs.masking import mask_of
from rllib_lite.errors import FAILURES, InputError
from rllib_lite.problems.table import Problem

CUT_OFF = "cut_off_by_limit"
"""The key that `LimitedSlots` sets in the last `info` of an episode that it truncated."""
StepResults = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Reward, terminated and truncated, each [slots]."""


def episode_name(seed: int, problem: Problem | None) -> str:
    """The seed and the problem that it takes to play an episode again, for messages."""
    if problem:
        return f"seed {seed} and problem {problem.id}"
    return f"seed {seed}"


class EnvSlots(Protocol):
    """A fixed number of environment slots, each of which plays one episode at a time."""

    obs: list[np.ndarray]
    """The current observations: for each leaf of the observation space, [slots, ...]."""

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        """Begin an episode in `slot`, on `problem` if the run has a data set, and update `obs`."""

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step the slots where `live` is set. What the others hold or return means nothing."""

    def info(self, slot: int) -> Info:
        """What the slot's last step returned as `info`."""

    def close(self) -> None:
        """Close the environments."""


class SeparateSlots:
    """One ordinary environment in each slot. Every result is checked, as `contract.py` says.

    With `env.action_mask`, the mask is the last array of `obs`.
    """

    def __init__(self, factory: EnvFactory, count: int) -> None:
        self.envs = factory.make_many(count)
        self.action_space = self.envs[0].action_space
        self._is_masked = factory.config.action_mask
        mask_size = mask_length(self.action_space) if self._is_masked else 0
        tree = SpaceTree(self.envs[0].observation_space, mask_size)
        self._episode_names = [""] * count
        self._episode_steps = [0] * count
        self._infos: list[Info] = [{}] * count
        self.obs = [leaf.empty(count) for leaf in tree.leaves]
        self._observed_arrays = list(zip(tree.observed, self.obs, strict=False))
        # The common case: one Box, whose arrays of the right shape and dtype need no closer look.
        first_leaf = tree.leaves[0]
        self._box_shape_and_dtype = None
        if not first_leaf.path and not first_leaf.is_choice:
            self._box_shape_and_dtype = (first_leaf.space.shape, first_leaf.space.dtype)

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        """Reset the slot's environment, which gets the problem's row as `options["problem"]`."""
        name = episode_name(seed, problem)
        self._episode_names[slot] = name
        self._episode_steps[slot] = 0
        options = {"options": {"problem": problem.row}} if problem else {}
        try:
            result = self.envs[slot].reset(seed=seed, **options)
        except InputError as error:
            raise InputError(f"the episode with {name} cannot be played: {error}") from None
        except FAILURES as error:
            raise env_error(f"resetting the episode with {name}", error) from error
        try:
            obs, info = unpacked("reset", result)
            self._store(slot, obs)
            if self._is_masked:
                self.obs[-1][slot] = mask_of(self.envs[slot], obs, info)
        except ContractViolation as breach:
            raise breach.in_episode("reset", name, 0) from None

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step the environments of the `live` slots, one after another."""
        count = len(self.envs)
        episode_steps = self._episode_steps
        rewards = np.zeros(count)
        terminated = np.zeros(count, bool)
        truncated = np.zeros(count, bool)
        # Plain ints for Discrete, which an environment may well use as keys or indices.
        is_discrete = actions.ndim == 1 and actions.dtype.kind in "iu"
        env_actions = actions.tolist() if is_discrete else actions
        for slot in np.flatnonzero(live).tolist():
            env = self.envs[slot]
            episode_steps[slot] += 1
            try:
                result = env.step(env_actions[slot])
            except FAILURES as error:
                doing = f"stepping the episode with {self._episode_names[slot]}"
                raise env_error(doing, error) from error
            try:
                obs, reward, is_terminated, is_truncated, info = unpacked("step", result)
                self._infos[slot] = info
                if not {type(reward), type(is_terminated), type(is_truncated)} <= PLAIN_NUMBERS:
                    reward = number("reward", reward)
                    is_terminated = number("terminated", is_terminated)
                    is_truncated = number("truncated", is_truncated)
                rewards[slot] = reward
                terminated[slot] = is_terminated
                truncated[slot] = is_truncated
                self._store(slot, obs)
                if self._is_masked:
                    # No action is chosen after the end, so no mask is asked for there.
                    is_done = is_terminated or is_truncated
                    self.obs[-1][slot] = True if is_done else mask_of(env, obs, info)
            except ContractViolation as breach:
                name = self._episode_names[slot]
                raise breach.in_episode("step", name, episode_steps[slot]) from None
        return rewards, terminated, truncated

    def info(self, slot: int) -> Info:
        """What the slot's last step returned as `info`."""
        return self._infos[slot]

    def close(self) -> None:
        """Close every environment."""
        for env in self.envs:
            env.close()

    def _store(self, slot: int, obs: object) -> None:
        """Check an observation, and copy it into the slot's entries of `self.obs`."""
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._box_shape_and_dtype:
            self.obs[0][slot] = obs
            return
        for leaf, array in self._observed_arrays:
            array[slot] = observed(leaf, obs)


class LimitedSlots:
    """Truncates the episodes of `slots` after `limit` steps, and sets `CUT_OFF` in their info."""

    def __init__(self, slots: EnvSlots, limit: int) -> None:
        self._slots = slots
        self._limit = limit
        self.obs = slots.obs
        count = len(slots.obs[0])
        self._steps = np.zeros(count, int)
        self._cut_off = np.zeros(count, bool)

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        """Begin an episode in `slot`, and count its steps from zero."""
        self._slots.reset(slot, seed, problem)
        self._steps[slot] = 0

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step the slots, and truncate the episodes that reach the limit without ending."""
        rewards, terminated, truncated = self._slots.step(actions, live)
        self._steps += 1
        self._cut_off = (self._steps >= self._limit) & live & ~(terminated | truncated)
        return rewards, terminated, truncated | self._cut_off

    def info(self, slot: int) -> Info:
        """The slot's last `info`, with `CUT_OFF` if the limit ended its episode."""
        info = self._slots.info(slot)
        return {**info, CUT_OFF: True} if self._cut_off[slot] else info

    def close(self) -> None:
        """Close the wrapped slots."""
        self._slots.close()
