"""A short look at the environment of a control policy, before a run starts."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Generator
from typing import Any

import numpy as np
from gymnasium import Space, Wrapper
from gymnasium.spaces import Box, Discrete

from rllib_lite.base.spaces import Spaces, SpaceTree, option_counts, real_bounds, side_by_side
from rllib_lite.config.sections.algorithms import AlgorithmSettings
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.control.starting import check_same_meaning
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.slots import SeparateSlots
from rllib_lite.errors import InputError
from rllib_lite.problems.table import Problem

_log = logging.getLogger(__name__)
_STEPS, _STEPS_WITH_WRAPPERS = 4, 32
_NATURE_SIDE = 36


def checked_spaces(factory: EnvFactory, model: ModelConfig) -> Spaces:
    tree = SpaceTree((spaces := factory.spaces())[0])
    if factory.for_evaluation:
        check_same_meaning(spaces, factory.for_evaluation.spaces())
    if left_out := [f"{leaf.name} ({type(leaf.space).__name__})" for leaf in tree.left_out]:
        _log.warning("The policy does not see %s, which no network can use.", ", ".join(left_out))
    if model.cnn == "nature":
        shapes = [leaf.space.shape for leaf in tree.leaves if len(leaf.space.shape) == 3]
        if min((min(own[1], max(own[::2])) for own in shapes), default=0) < _NATURE_SIDE:
            raise InputError(
                f"model.cnn is nature, which takes images of {_NATURE_SIDE} pixels a side or more, "
                f"but observation_space is {spaces[0]}; set model.cnn=small"
            )
    return spaces


def check_head(settings: AlgorithmSettings, space: Space[Any]) -> None:
    if settings.head == "values" and not isinstance(space, Discrete):
        wanted, other = "Discrete actions", "sac or ppo" if isinstance(space, Box) else "ppo"
    elif settings.head == "squashed" and not (
        isinstance(space, Box) and np.all(real_bounds(space))
    ):
        wanted, other = "a Box with bounds", "dqn or ppo" if isinstance(space, Discrete) else "ppo"
    else:
        return
    raise InputError(f"{settings.type} takes {wanted}, but action_space is {space}; use {other}")


def trial_episodes(factory: EnvFactory, problem: Problem | None) -> Generator[object, None, None]:
    """A reset and a few steps, again and again. The slots check what those return."""
    with contextlib.closing(SeparateSlots(factory, 1)) as slots:
        count = _STEPS_WITH_WRAPPERS if factory.wrappers else _STEPS
        states, first = [], list[bytes]()
        for episode in itertools.count():
            slots.action_space.seed(0)
            slots.reset(0, 0, copy.deepcopy(problem))
            shown = [leaf.tobytes() for leaf in slots.obs]
            for _ in range(count):
                action = (
                    _legal(slots) if factory.config.action_mask else slots.action_space.sample()
                )
                reward, terminated, truncated = slots.step(side_by_side([action]), np.ones(1, bool))
                shown += [part.tobytes() for part in (*slots.obs, reward)]
                if terminated[0] or truncated[0]:
                    break
            if factory.wrappers and episode < 2:
                states.append(_wrapper_states(slots.envs[0]))
                if episode and shown == first:
                    _warn_of_lasting_state(*states)
                first = shown
            yield shown


def _wrapper_states(env: Any) -> dict[tuple[str, str], object]:
    """The numbers that each wrapper holds. Gymnasium's own show their state in what they return."""
    found: dict[tuple[str, str], object] = {}
    while isinstance(env, Wrapper):
        kind = type(env)
        for name, value in () if kind.__module__.startswith("gymnasium.") else vars(env).items():
            key = f"{kind.__module__}:{kind.__name__}", name
            if isinstance(value, int | float | np.number | np.ndarray):
                found[key] = np.asarray(value).tobytes()
            elif isinstance(value, list | dict | set):
                found[key] = len(value)
        env = env.env
    return found


def _warn_of_lasting_state(*after: dict[tuple[str, str], object]) -> None:
    """`after` are the states after two episodes that were alike."""
    for wrapper, name in [key for key, value in after[0].items() if after[1].get(key) != value][:1]:
        _log.warning(
            "The wrapper %s keeps its %s from one episode to the next. That is not saved, so if it "
            "changes later episodes, resuming is not exact.",
            wrapper,
            name,
        )


def _legal(slots: SeparateSlots) -> np.ndarray:
    space: Any = slots.action_space
    parts = np.split(slots.obs[-1][0], np.cumsum(option_counts(space))[:-1])
    picks = [space.np_random.choice(np.flatnonzero(part)) for part in parts]
    return (np.reshape(picks, space.shape) + space.start).astype(space.dtype)
