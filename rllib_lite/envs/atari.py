"""The standard preprocessing of Atari games (Mnih et al., 2015), as one wrapper."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rllib_lite.base.import_strings import require_extra
from rllib_lite.errors import InputError

Env = gym.Env[Any, Any]


def preprocess(env: Env, noop_max: int = 30, frame_skip: int = 4, frames: int = 4) -> Env:
    """Bytes, [frames, 84, 84]. An episode is a whole game, and rewards stay as they are."""
    require_extra("atari", "cv2")
    if frame_skip > 1 and env.spec and env.spec.kwargs.get("frameskip") != 1:
        raise InputError("the Atari preprocessing skips frames itself; set env.kwargs.frameskip=1")
    return FrameStackObservation(_Started(AtariPreprocessing(env, noop_max, frame_skip)), frames)


class _Started(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE, for which some games wait at their start and after each lost life."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._lives = 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        if self._fire is not None:
            obs, _, _, _, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        more: Any = 0
        if self._fire is not None and info["lives"] < self._lives and not (terminated or truncated):
            obs, more, terminated, truncated, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return obs, float(reward) + more, terminated, truncated, info
