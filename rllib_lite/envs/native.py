"""The fast path: an environment's own vector form, made to behave like separate copies.

A vector form resets all lanes from one seed, and spends a step on each automatic reset. To reset
one lane with its own seed, we reset a second instance that has a single lane and copy its arrays
into place. That works where the state is NumPy arrays with an axis for the lanes. A trial against
separate copies decides whether it did, and otherwise those are used.
"""

import contextlib
import itertools
import logging
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rllib_lite.base.spaces import Leaf, SpaceTree, is_nested
from rllib_lite.envs.contract import Breach, checked
from rllib_lite.envs.factory import EnvFactory, env_error
from rllib_lite.envs.slots import Lanes, SeparateLanes, StepResults, episode_name
from rllib_lite.errors import FAILURES
from rllib_lite.problems.table import Problem

_log = logging.getLogger(__name__)
_TRIAL_LANES, _TRIAL_STEPS = 3, 100
_Vector = VectorEnv[Any, Any, Any]


class NativeLanes:
    def __init__(self, env: _Vector, single: _Vector, several: _Vector) -> None:
        """Which axes are the lanes' shows in how `several` differs from `single`."""
        self._env, self._single = env, single
        self._tree = SpaceTree(env.single_observation_space)
        self._seeds, self._began, self._time = [0] * env.num_envs, [0] * env.num_envs, 0
        self._infos: dict[str, Any] = {}
        self.obs = [leaf.empty(env.num_envs) for leaf in self._tree.leaves]
        for own in (env, single, several):
            own.reset(seed=0)
        # Asserting that our actions are valid, which they always are, takes a quarter of a step.
        vars(env.action_space)["contains"] = lambda actions: True
        self._state, self._fresh = vars(env.unwrapped), vars(single.unwrapped)
        self._lane_axes = {
            name: axis
            for name, array in vars(several.unwrapped).items()
            if isinstance(array, np.ndarray)
            for axis, size in enumerate(array.shape)
            if size != self._fresh[name].shape[axis]
        }
        if several is not env:
            several.close()

    def reset(self, lane: int, seed: int, problem: Problem | None = None) -> None:
        self._seeds[lane], self._began[lane] = seed, self._time
        try:
            obs, _ = self._single.reset(seed=seed)
        except FAILURES as error:
            raise env_error(f"resetting the episode with seed {seed}", error) from error
        for name, axis in self._lane_axes.items():
            self._state[name][(slice(None),) * axis + (slice(lane, lane + 1),)] = self._fresh[name]
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            array[lane] = leaf.pick(obs)[0]

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        try:
            obs, rewards, terminated, truncated, self._infos = self._env.step(actions)
        except FAILURES as error:
            raise env_error(f"stepping the episodes with seeds {self._seeds}", error) from error
        self._time += 1
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            value = np.asarray(leaf.pick(obs))
            if leaf.is_choice or value.shape != array.shape or value.dtype != array.dtype:
                self._check(leaf, value, live)
            array[:] = value
        return rewards * live, terminated & live, truncated & live

    def info(self, lane: int) -> dict[str, Any]:
        return _info_of(self._infos, lane)

    def close(self) -> None:
        self._env.close()
        self._single.close()

    def _check(self, leaf: Leaf, values: np.ndarray, live: np.ndarray) -> None:
        """Hold each lane to the space, unless a look at all of them shows nothing wrong."""
        is_whole = values.shape == (len(live), *leaf.space.shape)
        keeps_meaning = leaf.space.dtype.kind == "f" or np.can_cast(values.dtype, leaf.space.dtype)
        if is_whole and keeps_meaning and not (leaf.is_choice and leaf.outside(values).any()):
            return
        for lane in np.flatnonzero(live).tolist():
            try:
                if not is_whole:
                    raise Breach(
                        f"gave {leaf.name} the shape {values.shape} for {len(live)} of {leaf.space}"
                    )
                checked(leaf, values[lane])
            except Breach as breach:
                name, step = episode_name(self._seeds[lane], None), self._time - self._began[lane]
                raise breach.in_episode("vector form", name, step) from None


def _info_of(infos: dict[str, Any], lane: int) -> dict[str, Any]:
    return {
        name: _info_of(values, lane) if isinstance(values, dict) else values[lane]
        for name, values in infos.items()
        if isinstance(values, np.ndarray | dict) and not name.startswith("_")
        if f"_{name}" not in infos or infos[f"_{name}"][lane]
    }


def make_lanes(factory: EnvFactory, count: int, total: int = 0) -> Lanes:
    """The fastest lanes that play the episodes that separate environments would.

    `total` counts the lanes of all collectors. A single lane of several takes the vector form too,
    so as to round like them.
    """
    try:
        if max(count, total) > 1 and _passes_trial(factory) and (lanes := _native(factory, count)):
            return lanes
    except FAILURES as error:  # If separate copies are at fault too, they will say so themselves.
        _log.info("%s: its vector form cannot be used (%r)", factory.config.id, error)
    return SeparateLanes(factory, count)


def _native(factory: EnvFactory, count: int) -> NativeLanes | None:
    env, single = factory.make_native(count), factory.make_native(1)
    several = env if count > 1 else factory.make_native(2)
    return NativeLanes(env, single, several) if env and single and several else None


def _passes_trial(factory: EnvFactory) -> bool:
    if not (native := _native(factory, _TRIAL_LANES)):
        return False
    with (
        contextlib.closing(native),
        contextlib.closing(SeparateLanes(factory, _TRIAL_LANES)) as plain,
    ):
        space = plain.action_space
        if is_nested(space) or [own.shape for own in native.obs] != [
            own.shape for own in plain.obs
        ]:
            return False
        space.seed(0)
        ended = live = np.ones(_TRIAL_LANES, bool)
        seeds = itertools.count()
        for step in range(_TRIAL_STEPS):
            # Lane 0 is also reset in mid-episode, in case no episode ends within the trial.
            for lane in {*np.flatnonzero(ended).tolist(), *([0] if step == 7 else [])}:
                native.reset(lane, seed := next(seeds))
                plain.reset(lane, seed)
            actions = np.array([space.sample() for _ in live])
            expected, found = plain.step(actions, live), native.step(actions, live)
            pairs = zip((*found, *native.obs), (*expected, *plain.obs), strict=True)
            if not all(np.allclose(one, other, rtol=1e-5, atol=1e-6) for one, other in pairs):
                return False
            ended = expected[1] | expected[2]
    return True
