"""The stand-in for the environment of an offline run, which has only logged steps."""

from typing import Any

import gymnasium as gym

from rllib_lite.base.spaces import Spaces
from rllib_lite.errors import InputError


class AbsentEnv(gym.Env[Any, Any]):
    """An environment that has the logged data's spaces, and cannot be played."""

    def __init__(self, spaces: Spaces | None = None) -> None:
        if spaces is None:
            raise InputError(
                "this run has no environment, so it has no return. To score it, run its train "
                "command again with evaluation.env.id set"
            )
        self.observation_space, self.action_space = spaces
