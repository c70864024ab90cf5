"""One episode of a text environment, with its contract checked."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_lite.envs.contract import Breach, Info, number, unpacked
from rllib_lite.envs.factory import env_error
from rllib_lite.envs.lanes import episode_name
from rllib_lite.errors import FAILURES, InputError
from rllib_lite.problems.table import Problem


class Session:
    """`noise_seed` decides all after the reset, so a group shares its start and no more."""

    def __init__(self, env: Any, seed: int, problem: Problem | None, noise_seed: int) -> None:
        self._env, self.name, self._steps = env, episode_name(seed, problem), 0
        self.legal: list[str] = []
        self.reward, self.terminated, self.truncated = 0.0, False, False
        options = {"options": {"problem": problem.row}} if problem else {}
        self._call("reset", lambda: env.reset(seed=seed, **options))
        self.instructions = str(self.info.get("instructions", ""))
        env.unwrapped.np_random = np.random.default_rng(noise_seed)

    def step(self, action: str) -> float:
        """The reward, which is NaN if the environment gave None."""
        self._steps += 1
        self._call("step", lambda: self._env.step(action))
        return self.reward

    def _call(self, method: str, call: Callable[[], object]) -> None:
        try:
            result = call()
        except InputError as error:
            raise InputError(f"the episode with {self.name} cannot be played: {error}") from None
        except FAILURES as error:
            raise env_error(f"running {method} in the episode with {self.name}", error) from error
        try:
            self._take(*unpacked(method, result))
        except Breach as breach:
            raise breach.in_episode(method, self.name, self._steps) from None

    def _take(self, obs: object, *rest: Any) -> None:
        if not isinstance(obs, str):
            raise Breach(f"gave the observation {obs!r:.200}; a language model needs a string")
        self.obs = obs
        self.info: Info = rest[-1]
        if outcome := rest[:-1]:
            self.reward = math.nan if outcome[0] is None else number("reward", outcome[0])
            self.terminated = bool(number("terminated", outcome[1]))
            self.truncated = bool(number("truncated", outcome[2]))
        if (legal := self.info.get("legal_actions")) is None:
            return
        is_list = isinstance(legal, list | tuple | np.ndarray)
        if not (is_list and all(isinstance(one, str) and one for one in legal)):
            raise Breach(f"gave info['legal_actions'] as {legal!r:.80}; give a list of strings")
        self.legal = list(legal)
