"""CartPole that cannot be solved without memory."""

from typing import Any

import gymnasium as gym


def cartpole(render_mode: str | None = None) -> gym.Env[Any, Any]:
    """CartPole-v1, showing only the cart's position and the pole's angle."""
    env: Any = gym.make("CartPole-v1", render_mode=render_mode, disable_env_checker=True)
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)
