"""One episode of a text environment, with its contract checked."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_lite.envs.factory import env_error
from rllib_lite.envs.lanes import episode_name
from rllib_lite.errors import InputError
from rllib_lite.problems.table import Problem


class Session:
    """`noise_seed` decides all after the reset, so a group shares its start and no more."""

    def __init__(self, env: Any, seed: int, problem: Problem | None, noise_seed: int) -> None:
        self._env, self.name = env, episode_name(seed, problem)
        self.legal: list[str] = []
        self.terminated = self.truncated = False
        options = {"options": {"problem": problem.row}} if problem else {}
        self._call("reset", ("obs", "info"), lambda: env.reset(seed=seed, **options))
        self.instructions = str(self.info.get("instructions", ""))
        env.unwrapped.np_random = np.random.default_rng(noise_seed)

    def step(self, action: str) -> float:
        """The reward, which is NaN if the environment gave None."""
        names = "obs", "reward", "terminated", "truncated", "info"
        _, reward, terminated, truncated, _ = self._call(
            "step", names, lambda: self._env.step(action)
        )
        self.terminated, self.truncated = bool(terminated), bool(truncated)
        if reward is not None and not isinstance(reward, numbers.Real | np.bool_):
            raise InputError(
                f"the episode with {self.name} got the reward {reward!r:.80}; give a number"
            )
        return math.nan if reward is None else float(reward)

    def _call(self, method: str, names: tuple[str, ...], call: Callable[[], Any]) -> Any:
        try:
            result = call()
        except InputError as error:
            raise InputError(f"the episode with {self.name} cannot be played: {error}") from None
        except Exception as error:
            raise env_error(f"running {method} in the episode with {self.name}", error) from error
        whole = isinstance(result, tuple) and len(result) == len(names)
        if not (whole and isinstance(result[0], str) and isinstance(result[-1], dict)):
            raise InputError(
                f"the environment's {method} returned {result!r:.200}; a language model needs "
                f"({', '.join(names)}), where obs is a string and info a dict"
            )
        self.obs: str = result[0]
        self.info: dict[str, Any] = result[-1]
        if (legal := self.info.get("legal_actions")) is None:
            return result
        is_list = isinstance(legal, list | tuple | np.ndarray)
        if not (is_list and all(isinstance(one, str) and one for one in legal)):
            raise InputError(f"info['legal_actions'] is {legal!r:.80}; give a list of strings")
        self.legal = list(legal)
        return result
