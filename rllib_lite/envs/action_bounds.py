"""Giving an action back the bounds that a wrapper such as `ClipAction` hides.

A Box action is learned in units of its bounds, so without them its scale would be lost.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rllib_lite.base.spaces import is_unbounded_box
from rllib_lite.errors import FAILURES

_PROBE_ACTIONS = 8
"""How many random actions are tried to see whether a wrapper changes them."""


def with_inner_action_bounds(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """`env`, with the bounds of the action space that its outer wrappers report as endless.

    A wrapper that transforms actions has a scale of its own, and is left as it is.
    """
    if not is_unbounded_box(getattr(env, "action_space", None)):
        return env
    unbounded_wrappers = []
    inner = env
    while isinstance(inner, gym.Wrapper) and is_unbounded_box(inner.action_space):
        unbounded_wrappers.append(inner)
        inner = inner.env
    space = inner.action_space
    if not isinstance(space, spaces.Box) or is_unbounded_box(space):
        return env
    if not all(_passes_actions_on(wrapper, space) for wrapper in unbounded_wrappers):
        return env
    bounded: gym.Wrapper[Any, Any, Any, Any] = gym.Wrapper(env)
    bounded.action_space = space
    return bounded


def _passes_actions_on(wrapper: gym.Wrapper[Any, Any, Any, Any], space: spaces.Box) -> bool:
    """Whether `wrapper` leaves the actions that lie inside `space` as they are."""
    if not isinstance(wrapper, gym.ActionWrapper):
        return wrapper.action_space is wrapper.env.action_space
    probes = spaces.Box(space.low, space.high, dtype=space.dtype.type, seed=0)
    try:
        actions = [probes.sample() for _ in range(_PROBE_ACTIONS)]
        return all(np.array_equal(wrapper.action(action.copy()), action) for action in actions)
    except FAILURES:  # It may need a reset first.
        return False
