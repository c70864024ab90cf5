"""The fast path: an environment's own vector form, made to behave like separate copies.

A vector form resets all slots from one seed, and spends a step on each automatic reset. To reset
one slot with its own seed, we reset a second instance that has a single slot and copy its arrays
into place. That works where the state is NumPy arrays with an axis for the slots. A trial against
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
from rllib_lite.envs.slots import EnvSlots, SeparateSlots, StepResults, episode_name
from rllib_lite.errors import FAILURES
from rllib_lite.problems.table import Problem

_log = logging.getLogger(__name__)
_TRIAL_SLOTS, _TRIAL_STEPS = 3, 100
_Vector = VectorEnv[Any, Any, Any]


class NativeSlots:
    def __init__(self, env: _Vector, single: _Vector, several: _Vector) -> None:
        """Which axes are the slots' shows in how `several` differs from `single`."""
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
        self._slot_axes = {
            name: axis
            for name, array in vars(several.unwrapped).items()
            if isinstance(array, np.ndarray)
            for axis, size in enumerate(array.shape)
            if size != self._fresh[name].shape[axis]
        }
        if several is not env:
            several.close()

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        self._seeds[slot], self._began[slot] = seed, self._time
        try:
            obs, _ = self._single.reset(seed=seed)
        except FAILURES as error:
            raise env_error(f"resetting the episode with seed {seed}", error) from error
        for name, axis in self._slot_axes.items():
            self._state[name][(slice(None),) * axis + (slice(slot, slot + 1),)] = self._fresh[name]
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            array[slot] = leaf.pick(obs)[0]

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

    def info(self, slot: int) -> dict[str, Any]:
        return _info_of(self._infos, slot)

    def close(self) -> None:
        self._env.close()
        self._single.close()

    def _check(self, leaf: Leaf, values: np.ndarray, live: np.ndarray) -> None:
        """Hold each slot to the space, unless a look at all of them shows nothing wrong."""
        is_whole = values.shape == (len(live), *leaf.space.shape)
        keeps_meaning = leaf.space.dtype.kind == "f" or np.can_cast(values.dtype, leaf.space.dtype)
        if is_whole and keeps_meaning and not (leaf.is_choice and leaf.outside(values).any()):
            return
        for slot in np.flatnonzero(live).tolist():
            try:
                if not is_whole:
                    raise Breach(
                        f"gave {leaf.name} the shape {values.shape} for {len(live)} of {leaf.space}"
                    )
                checked(leaf, values[slot])
            except Breach as breach:
                name, step = episode_name(self._seeds[slot], None), self._time - self._began[slot]
                raise breach.in_episode("vector form", name, step) from None


def _info_of(infos: dict[str, Any], slot: int) -> dict[str, Any]:
    return {
        name: _info_of(values, slot) if isinstance(values, dict) else values[slot]
        for name, values in infos.items()
        if isinstance(values, np.ndarray | dict) and not name.startswith("_")
        if f"_{name}" not in infos or infos[f"_{name}"][slot]
    }


def make_slots(factory: EnvFactory, count: int, total: int = 0) -> EnvSlots:
    """The fastest slots that play the episodes that separate environments would.

    `total` counts the slots of all collectors. A single slot of several takes the vector form too,
    so as to round like them.
    """
    try:
        if max(count, total) > 1 and _passes_trial(factory) and (slots := _native(factory, count)):
            return slots
    except FAILURES as error:  # If separate copies are at fault too, they will say so themselves.
        _log.info("%s: its vector form cannot be used (%r)", factory.config.id, error)
    return SeparateSlots(factory, count)


def _native(factory: EnvFactory, count: int) -> NativeSlots | None:
    env, single = factory.make_native(count), factory.make_native(1)
    several = env if count > 1 else factory.make_native(2)
    return NativeSlots(env, single, several) if env and single and several else None


def _passes_trial(factory: EnvFactory) -> bool:
    if not (native := _native(factory, _TRIAL_SLOTS)):
        return False
    with (
        contextlib.closing(native),
        contextlib.closing(SeparateSlots(factory, _TRIAL_SLOTS)) as plain,
    ):
        space = plain.action_space
        if is_nested(space) or [own.shape for own in native.obs] != [
            own.shape for own in plain.obs
        ]:
            return False
        space.seed(0)
        ended = live = np.ones(_TRIAL_SLOTS, bool)
        seeds = itertools.count()
        for step in range(_TRIAL_STEPS):
            # Slot 0 is also reset in mid-episode, in case no episode ends within the trial.
            for slot in {*np.flatnonzero(ended).tolist(), *([0] if step == 7 else [])}:
                native.reset(slot, seed := next(seeds))
                plain.reset(slot, seed)
            actions = np.array([space.sample() for _ in live])
            expected, found = plain.step(actions, live), native.step(actions, live)
            pairs = zip((*found, *native.obs), (*expected, *plain.obs), strict=True)
            if not all(np.allclose(one, other, rtol=1e-5, atol=1e-6) for one, other in pairs):
                return False
            ended = expected[1] | expected[2]
    return True
