"""Environments side by side, each in a slot that is reset on its own with a seed of its own.

Nothing here resets by itself, so no transition is ever invented across the end of an episode.
"""

from typing import Protocol

import numpy as np

from rllib_lite.base.masks import mask_length
from rllib_lite.base.spaces import SpaceTree
from rllib_lite.envs.contract import (
    PLAIN_NUMBERS,
    RESULTS,
    Breach,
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
StepResults = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Reward, terminated and truncated, each [slots]."""


def episode_name(seed: int, problem: Problem | None) -> str:
    """What it takes to play an episode again, for messages."""
    return f"seed {seed}" + (f" and problem {problem.id}" if problem else "")


class EnvSlots(Protocol):
    obs: list[np.ndarray]
    """The current observations: for each leaf, [slots, ...]."""

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None: ...

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step the slots where `live` is set. What the others hold or return means nothing."""

    def info(self, slot: int) -> Info:
        """What the slot's last step returned as `info`."""

    def close(self) -> None: ...


class SeparateSlots:
    """One ordinary environment in each slot. Every result is held to the contract."""

    def __init__(self, factory: EnvFactory, count: int) -> None:
        self.envs = factory.make_many(count)
        self.action_space, self._is_masked = self.envs[0].action_space, factory.config.action_mask
        mask = mask_length(self.action_space) if self._is_masked else 0
        tree = SpaceTree(self.envs[0].observation_space, mask)
        leaves = tree.leaves
        self._names, self._steps = [""] * count, [0] * count
        self._infos: list[Info] = [{}] * count
        self.obs = [leaf.empty(count) for leaf in leaves]
        self._targets = list(zip(tree.observed, self.obs, strict=False))
        # The common case: one Box, whose arrays of the right shape and dtype need no closer look.
        first = leaves[0]
        self._plain = (
            None if first.path or first.is_choice else (first.space.shape, first.space.dtype)
        )

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        self._names[slot], self._steps[slot] = (name := episode_name(seed, problem)), 0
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
        except Breach as breach:
            raise breach.in_episode("reset", name, 0) from None

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        count, steps = len(self.envs), self._steps
        rewards = np.zeros(count)
        terminated, truncated = np.zeros(count, bool), np.zeros(count, bool)
        # Plain ints for Discrete, which an environment may well use as keys or indices.
        given = actions.tolist() if actions.ndim == 1 and actions.dtype.kind in "iu" else actions
        for slot in np.flatnonzero(live).tolist():
            steps[slot] += 1
            try:
                result = self.envs[slot].step(given[slot])
            except FAILURES as error:
                doing = f"stepping the episode with {self._names[slot]}"
                raise env_error(doing, error) from error
            try:
                obs, reward, ends, is_cut, self._infos[slot] = unpacked("step", result)
                if not {type(reward), type(ends), type(is_cut)} <= PLAIN_NUMBERS:
                    reward, ends, is_cut = map(number, RESULTS["step"][1:4], (reward, ends, is_cut))
                rewards[slot], terminated[slot], truncated[slot] = reward, ends, is_cut
                self._store(slot, obs)
                if self._is_masked:  # Nothing is chosen after the end.
                    env, info = self.envs[slot], self._infos[slot]
                    self.obs[-1][slot] = True if ends or is_cut else mask_of(env, obs, info)
            except Breach as breach:
                raise breach.in_episode("step", self._names[slot], steps[slot]) from None
        return rewards, terminated, truncated

    def info(self, slot: int) -> Info:
        return self._infos[slot]

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _store(self, slot: int, obs: object) -> None:
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._plain:
            self.obs[0][slot] = obs
            return
        for leaf, array in self._targets:
            array[slot] = observed(leaf, obs)


class LimitedSlots:
    """Truncates episodes after `limit` steps, and sets `cut_off` in their last `info`."""

    def __init__(self, slots: EnvSlots, limit: int) -> None:
        self._slots, self._limit, self.obs = slots, limit, slots.obs
        self._steps = np.zeros(len(slots.obs[0]), int)
        self._cut_off = np.zeros(len(self._steps), bool)

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        self._slots.reset(slot, seed, problem)
        self._steps[slot] = 0

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        rewards, terminated, truncated = self._slots.step(actions, live)
        self._steps += 1
        self._cut_off = (self._steps >= self._limit) & live & ~(terminated | truncated)
        return rewards, terminated, truncated | self._cut_off

    def info(self, slot: int) -> Info:
        info = self._slots.info(slot)
        return {**info, CUT_OFF: True} if self._cut_off[slot] else info

    def close(self) -> None:
        self._slots.close()
