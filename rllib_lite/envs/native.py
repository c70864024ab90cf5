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
from rllib_lite.envs.contract import ContractViolation, checked
from rllib_lite.envs.factory import EnvFactory, env_error
from rllib_lite.envs.slots import EnvSlots, SeparateSlots, StepResults, episode_name
from rllib_lite.errors import FAILURES
from rllib_lite.problems.table import Problem

_log = logging.getLogger(__name__)
_TRIAL_SLOTS = 3
_TRIAL_STEPS = 100
_TRIAL_RESET_STEP = 7
"""The step at which the trial resets slot 0 in mid-episode, in case no episode ends in it."""
_Vector = VectorEnv[Any, Any, Any]


class NativeSlots:
    """Environment slots that are all stepped by one call of the environment's vector form.

    Args:
        env: The vector form that is stepped, with one slot for each episode.
        single: An instance with one slot, which makes the state of each new episode.
        several: An instance with more than one slot, which may be `env`. The axes in which its
            arrays differ from those of `single` are the slots' axes.
    """

    def __init__(self, env: _Vector, single: _Vector, several: _Vector) -> None:
        self._env = env
        self._single = single
        self._tree = SpaceTree(env.single_observation_space)
        # For messages: each episode's seed, and the value of `_steps` when it began.
        self._seeds = [0] * env.num_envs
        self._start_steps = [0] * env.num_envs
        self._steps = 0
        self._infos: dict[str, Any] = {}
        self.obs = [leaf.empty(env.num_envs) for leaf in self._tree.leaves]
        for instance in (env, single, several):
            instance.reset(seed=0)
        # Asserting that our actions are valid, which they always are, takes a quarter of a step.
        vars(env.action_space)["contains"] = lambda actions: True
        self._state = vars(env.unwrapped)
        self._single_state = vars(single.unwrapped)
        self._slot_axes = _slot_axes(vars(several.unwrapped), self._single_state)
        if several is not env:
            several.close()

    def reset(self, slot: int, seed: int, problem: Problem | None = None) -> None:
        """Begin an episode in the single instance, and copy its state into `slot`."""
        self._seeds[slot] = seed
        self._start_steps[slot] = self._steps
        try:
            obs, _ = self._single.reset(seed=seed)
        except FAILURES as error:
            raise env_error(f"resetting the episode with seed {seed}", error) from error
        for name, axis in self._slot_axes.items():
            leading_axes = (slice(None),) * axis
            self._state[name][(*leading_axes, slice(slot, slot + 1))] = self._single_state[name]
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            array[slot] = leaf.pick(obs)[0]

    def step(self, actions: np.ndarray, live: np.ndarray) -> StepResults:
        """Step every slot. Those that are not `live` give a zero reward, and never end."""
        try:
            obs, rewards, terminated, truncated, self._infos = self._env.step(actions)
        except FAILURES as error:
            raise env_error(f"stepping the episodes with seeds {self._seeds}", error) from error
        self._steps += 1
        for leaf, array in zip(self._tree.leaves, self.obs, strict=True):
            value = np.asarray(leaf.pick(obs))
            if leaf.is_choice or value.shape != array.shape or value.dtype != array.dtype:
                self._check(leaf, value, live)
            array[:] = value
        return rewards * live, terminated & live, truncated & live

    def info(self, slot: int) -> dict[str, Any]:
        """The slot's share of the last step's `info`."""
        return _info_of(self._infos, slot)

    def close(self) -> None:
        """Close both instances of the vector form."""
        self._env.close()
        self._single.close()

    def _check(self, leaf: Leaf, values: np.ndarray, live: np.ndarray) -> None:
        """Check each live slot against the space, unless a look at all shows nothing wrong."""
        has_right_shape = values.shape == (len(live), *leaf.space.shape)
        keeps_meaning = leaf.space.dtype.kind == "f" or np.can_cast(values.dtype, leaf.space.dtype)
        if has_right_shape and keeps_meaning:
            has_invalid_choice = leaf.is_choice and leaf.outside(values).any()
            if not has_invalid_choice:
                return
        for slot in np.flatnonzero(live).tolist():
            try:
                if not has_right_shape:
                    raise ContractViolation(
                        f"gave {leaf.name} the shape {values.shape} for {len(live)} of {leaf.space}"
                    )
                checked(leaf, values[slot])
            except ContractViolation as breach:
                name = episode_name(self._seeds[slot], None)
                step = self._steps - self._start_steps[slot]
                raise breach.in_episode("vector form", name, step) from None


def _slot_axes(several_state: dict[str, Any], single_state: dict[str, Any]) -> dict[str, int]:
    """For each array attribute whose shape depends on the number of slots, the axis that does."""
    axes = {}
    for name, array in several_state.items():
        if not isinstance(array, np.ndarray):
            continue
        for axis, size in enumerate(array.shape):
            if size != single_state[name].shape[axis]:
                axes[name] = axis
    return axes


def _info_of(infos: dict[str, Any], slot: int) -> dict[str, Any]:
    """One slot's entries of a batched info, where `_name` marks the slots that have `name`."""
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
        if max(count, total) > 1 and _passes_trial(factory):
            slots = _native_slots(factory, count)
            if slots:
                return slots
    except FAILURES as error:  # If separate copies are at fault too, they will say so themselves.
        _log.info("%s: its vector form cannot be used (%r)", factory.config.id, error)
    return SeparateSlots(factory, count)


def _native_slots(factory: EnvFactory, count: int) -> NativeSlots | None:
    """Slots in the environment's vector form, or None if it has none that may be used."""
    env = factory.make_native(count)
    single = factory.make_native(1)
    several = env if count > 1 else factory.make_native(2)
    if env and single and several:
        return NativeSlots(env, single, several)
    return None


def _passes_trial(factory: EnvFactory) -> bool:
    """Whether the environment has a vector form that plays what separate copies play."""
    native = _native_slots(factory, _TRIAL_SLOTS)
    if not native:
        return False
    with (
        contextlib.closing(native),
        contextlib.closing(SeparateSlots(factory, _TRIAL_SLOTS)) as separate,
    ):
        native_shapes = [array.shape for array in native.obs]
        separate_shapes = [array.shape for array in separate.obs]
        if is_nested(separate.action_space) or native_shapes != separate_shapes:
            return False
        return _play_alike(native, separate)


def _play_alike(native: NativeSlots, separate: SeparateSlots) -> bool:
    """Whether the same seeds and random actions give the same results, up to rounding."""
    action_space = separate.action_space
    action_space.seed(0)
    live = np.ones(_TRIAL_SLOTS, bool)
    ended = np.ones(_TRIAL_SLOTS, bool)
    seeds = itertools.count()
    for step in range(_TRIAL_STEPS):
        if step == _TRIAL_RESET_STEP:
            ended[0] = True
        for slot in np.flatnonzero(ended).tolist():
            seed = next(seeds)
            native.reset(slot, seed)
            separate.reset(slot, seed)
        actions = np.array([action_space.sample() for _ in range(_TRIAL_SLOTS)])
        rewards, terminated, truncated = separate.step(actions, live)
        native_results = native.step(actions, live)
        expected_arrays = (rewards, terminated, truncated, *separate.obs)
        native_arrays = (*native_results, *native.obs)
        for actual, expected in zip(native_arrays, expected_arrays, strict=True):
            if not np.allclose(actual, expected, rtol=1e-5, atol=1e-6):
                return False
        ended = terminated | truncated
    return True
