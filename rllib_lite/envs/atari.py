"""The standard preprocessing of Atari games (Mnih et al., 2015), as one wrapper."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from rllib_lite.base.import_strings import require_extra
from rllib_lite.errors import InputError

Env = gym.Env[Any, Any]


def preprocess(env: Env, noop_max: int = 30, frame_skip: int = 4, frames: int = 4) -> Env:
    """Wrap an Atari game so that it shows stacked grey frames, as bytes of shape [frames, 84, 84].

    An episode is a whole game, and rewards stay as they are.

    Args:
        env: The game. It must not skip frames itself if `frame_skip` is over 1.
        noop_max: The most no-op actions at the start of an episode.
        frame_skip: For how many frames each action is repeated.
        frames: How many of the latest observations are stacked.
    """
    require_extra("atari", "cv2")
    if frame_skip > 1 and env.spec and env.spec.kwargs.get("frameskip") != 1:
        raise InputError("the Atari preprocessing skips frames itself; set env.kwargs.frameskip=1")
    preprocessed = AtariPreprocessing(env, noop_max, frame_skip)
    return FrameStackObservation(_PressFire(preprocessed), frames)


class _PressFire(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE, for which some games wait at their start and after each lost life."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        self._fire = meanings.index("FIRE") if "FIRE" in meanings else None
        self._lives = 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Start a game, and press FIRE if the game has that action."""
        obs, info = self.env.reset(**options)
        if self._fire is not None:
            obs, _, _, _, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take the action, and press FIRE if it cost a life and the game goes on."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        fire_reward: Any = 0
        if self._fire is not None and info["lives"] < self._lives and not (terminated or truncated):
            obs, fire_reward, terminated, truncated, info = self.env.step(self._fire)
        self._lives = info["lives"]
        return obs, float(reward) + fire_reward, terminated, truncated, info
