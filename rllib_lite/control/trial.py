"""A short look at the environment of a control policy, before a run starts.

This checks that the spaces suit the network and the algorithm, and plays a few random steps, so
that a broken environment is reported at once and not from inside a worker.
"""

import contextlib
import copy
import logging
from collections.abc import Generator
from typing import Any

import numpy as np
from gymnasium import Space, Wrapper
from gymnasium.spaces import Box, Discrete

from rllib_lite.agents.base import TrialEpisode
from rllib_lite.base.spaces import Spaces, SpaceTree, finite_bounds, option_counts, stack_actions
from rllib_lite.config.sections.algorithms import AlgorithmSettings
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.starting import check_same_meaning
from rllib_lite.control.step_timing import TimedEnv
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.slots import SeparateSlots
from rllib_lite.errors import InputError
from rllib_lite.problems.table import Problem

_log = logging.getLogger(__name__)
_STEPS = 4
_STEPS_WITH_WRAPPERS = 32
"""How many steps of an episode the trial plays, without and with `env.wrappers`."""
_NATURE_SIDE = 36
"""The shortest side of an image from which the Nature CNN's convolutions leave a pixel."""

_WrapperStates = dict[tuple[str, str], object]
"""A fingerprint of each attribute, by the wrapper's module:class and the attribute's name."""


def checked_spaces(factory: EnvFactory, model: ModelConfig) -> Spaces:
    """The environment's spaces. Refuses those that `model` or `evaluation.env` does not suit."""
    spaces = factory.spaces()
    if factory.for_evaluation:
        check_same_meaning(spaces, factory.for_evaluation.spaces())
    check_observations(spaces[0], model)
    return spaces


def check_observations(observation_space: Space[Any], model: ModelConfig) -> None:
    """Refuse images that `model` cannot take, and warn of parts that no network can use."""
    tree = SpaceTree(observation_space)
    left_out = [f"{leaf.name} ({type(leaf.space).__name__})" for leaf in tree.left_out]
    if left_out:
        _log.warning("The policy does not see %s, which no network can use.", ", ".join(left_out))
    if model.cnn == "nature" and _shortest_image_side(tree) < _NATURE_SIDE:
        raise InputError(
            f"model.cnn is nature, which takes images of {_NATURE_SIDE} pixels a side or more, "
            f"but observation_space is {observation_space}; set model.cnn=small"
        )


def _shortest_image_side(tree: SpaceTree) -> int:
    """The least height or width of any image in `tree`, or 0 if it has none."""
    sides = []
    for leaf in tree.leaves:
        if len(leaf.space.shape) == 3:
            first, middle, last = leaf.space.shape
            sides += [middle, max(first, last)]  # The shorter outer axis holds the channels.
    return min(sides, default=0)


def check_head(settings: AlgorithmSettings, space: Space[Any]) -> None:
    """Refuse an action `space` that the algorithm cannot act in, and name one that can."""
    is_bounded_box = isinstance(space, Box) and np.all(finite_bounds(space))
    if settings.head == "values" and not isinstance(space, Discrete):
        needed = "Discrete actions"
        alternatives = "sac or ppo" if isinstance(space, Box) else "ppo"
    elif settings.head == "squashed" and not is_bounded_box:
        needed = "a Box with bounds"
        alternatives = "dqn or ppo" if isinstance(space, Discrete) else "ppo"
    else:
        return
    raise InputError(
        f"{settings.type} takes {needed}, but action_space is {space}; use {alternatives}"
    )


def trial_episodes(
    factory: EnvFactory, problem: Problem | None, envs: int
) -> Generator[TrialEpisode, None, None]:
    """Play the same reset and random actions again and again, and yield each episode.

    The slots check what the environment returns. After the second episode, this warns of a wrapper
    that carries state from one episode to the next. `envs` is `rollout.envs`.
    """
    with contextlib.closing(SeparateSlots(factory, 1)) as slots:
        env = slots.envs[0]
        timed_env = TimedEnv(env)
        slots.envs[0] = timed_env
        # A vector form steps all environments in about the time of one.
        steps_per_call = envs if factory.has_vector_form else 1

        def play() -> TrialEpisode:
            shown, has_ended = _play_start(slots, factory, problem)
            cost = timed_env.step_cost(has_ended=has_ended, steps_per_call=steps_per_call)
            return TrialEpisode(shown, cost)

        first = play()
        first_states = _wrapper_states(env) if factory.wrappers else {}
        yield first

        second = play()
        if factory.wrappers and second.shown == first.shown:
            _warn_of_lasting_state(first_states, _wrapper_states(env))
        yield second

        while True:
            yield play()


def _play_start(
    slots: SeparateSlots, factory: EnvFactory, problem: Problem | None
) -> tuple[list[bytes], bool]:
    """Play the first steps of an episode with seed 0.

    Returns its observations and rewards, and whether it has ended.
    """
    slots.action_space.seed(0)
    slots.reset(0, 0, copy.deepcopy(problem))
    shown = [leaf.tobytes() for leaf in slots.obs]
    steps = _STEPS_WITH_WRAPPERS if factory.wrappers else _STEPS
    for _ in range(steps):
        if factory.config.action_mask:
            action = _random_legal_action(slots)
        else:
            action = slots.action_space.sample()
        reward, terminated, truncated = slots.step(stack_actions([action]), np.ones(1, bool))
        shown += [leaf.tobytes() for leaf in slots.obs]
        shown.append(reward.tobytes())
        if terminated[0] or truncated[0]:
            return shown, True
    return shown, False


def _wrapper_states(env: Any) -> _WrapperStates:
    """The numbers that each wrapper of `env` holds, and the lengths of its collections."""
    states: _WrapperStates = {}
    while isinstance(env, Wrapper):
        wrapper_class = type(env)
        # Gymnasium's own wrappers show their state in what they return.
        if not wrapper_class.__module__.startswith("gymnasium."):
            wrapper = f"{wrapper_class.__module__}:{wrapper_class.__name__}"
            for name, value in vars(env).items():
                if isinstance(value, int | float | np.number | np.ndarray):
                    states[wrapper, name] = np.asarray(value).tobytes()
                elif isinstance(value, list | dict | set):
                    states[wrapper, name] = len(value)
        env = env.env
    return states


def _warn_of_lasting_state(after_first: _WrapperStates, after_second: _WrapperStates) -> None:
    """Warn of the first attribute that differs after two episodes that were alike."""
    for (wrapper, name), value in after_first.items():
        if after_second.get((wrapper, name)) != value:
            _log.warning(
                "The wrapper %s keeps its %s from one episode to the next. That is not saved, so "
                "if it changes later episodes, resuming is not exact.",
                wrapper,
                name,
            )
            return


def _random_legal_action(slots: SeparateSlots) -> np.ndarray:
    """A random action that the mask of the first slot allows."""
    space: Any = slots.action_space
    mask = slots.obs[-1][0]
    masks_by_entry = np.split(mask, np.cumsum(option_counts(space))[:-1])
    picks = [space.np_random.choice(np.flatnonzero(entry_mask)) for entry_mask in masks_by_entry]
    return (np.reshape(picks, space.shape) + space.start).astype(space.dtype)
