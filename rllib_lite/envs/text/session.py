"""One episode of a text environment, with its contract checked."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_lite.envs.contract import Breach, Info, number, unpacked
from rllib_lite.envs.factory import env_error
from rllib_lite.envs.lanes import episode_name
from rllib_lite.envs.text.calls import Calls, Failure
from rllib_lite.envs.text.messages import Message, as_prompt
from rllib_lite.envs.text.prompts import Prompts
from rllib_lite.errors import FAILURES, EnvError, InputError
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
        self.takes_any_answer = isinstance(env.unwrapped, Prompts)
        """Whether even an empty one is an action."""

    def step(self, action: str) -> float:
        """The reward, which is NaN if the environment gave None."""
        self._steps += 1
        self._call("step", lambda: self._env.step(action))
        return self.reward

    def score(self, answer: str, calls: Calls) -> Callable[[], float | EnvError]:
        """The only step of a plain `Prompts`, after which the environment is free for another.

        The function that it returns waits for the reward, or says why there is none.
        """
        env, self._steps, self.terminated = self._env.unwrapped, 1, True
        pending = [calls.start(call) for call in env.rewards.calls(answer, env.problem)]

        def reward() -> float | EnvError:
            results = [result() for result in pending]
            for failure in (own for own in results if isinstance(own, Failure)):
                doing = f"scoring the episode with {self.name}"
                return env_error(doing, failure.error, "the reward function")

            def step() -> object:
                total, info = env.rewards.total(results)
                return "", total, True, False, info

            self._call("step", step)
            return self.reward

        return reward

    def _call(self, method: str, call: Callable[[], object]) -> None:
        try:
            result = call()
        except Breach as breach:
            raise breach.in_episode(method, self.name, self._steps) from None
        except InputError as error:
            raise InputError(f"the episode with {self.name} cannot be played: {error}") from None
        except FAILURES as error:
            raise env_error(f"running {method} in the episode with {self.name}", error) from error
        try:
            self._take(*unpacked(method, result))
        except Breach as breach:
            raise breach.in_episode(method, self.name, self._steps) from None

    def _take(self, obs: object, *rest: Any) -> None:
        is_chat = isinstance(obs, list) and not self._steps
        if not (is_chat or isinstance(obs, str)):
            raise Breach(f"gave the observation {obs!r:.200}; a language model needs a string")
        self.obs: str | list[Message] = obs if isinstance(obs, str) else as_prompt(obs)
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
