"""Timing an environment's steps during the trial, for choosing the number of collectors."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from rllib_lite.agents.base import StepCost

_USUAL_EPISODE_STEPS = 100
"""The guess at an episode's length, if none has ended in the trial."""


class TimedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Times an environment that plays the start of the same episode again and again.

    Each step counts with the least time that it has ever taken. That leaves out what a first call
    loads, and the moments in which other processes had the core.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._steps = 0
        # By the number of the step, where 0 is the reset.
        self._seconds: dict[int, float] = {}
        self._cpu_seconds: dict[int, float] = {}

    def reset(self, **options: Any) -> Any:
        """Reset the environment, and note how long that took."""
        self._steps = 0
        return self._timed(partial(self.env.reset, **options))

    def step(self, action: Any) -> Any:
        """Step the environment, and note how long that took."""
        self._steps += 1
        return self._timed(partial(self.env.step, action))

    def step_cost(self, *, has_ended: bool, steps_per_call: int) -> StepCost:
        """The cost of one step, by all that has been played so far.

        Args:
            has_ended: Whether the last episode was played to its end.
            steps_per_call: How many environments a run is going to step with one call.
        """
        episode_steps = self._steps if has_ended else _USUAL_EPISODE_STEPS

        def per_step(times: dict[int, float]) -> float:
            reset, *steps = times.values()
            return (sum(steps) / len(steps) + reset / episode_steps) / steps_per_call

        return StepCost(per_step(self._seconds), per_step(self._cpu_seconds), episode_steps)

    def _timed(self, call: Callable[[], Any]) -> Any:
        cpu_before = time.thread_time()
        before = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - before
        cpu_seconds = min(time.thread_time() - cpu_before, seconds)
        step = self._steps
        self._seconds[step] = min(self._seconds.get(step, math.inf), seconds)
        self._cpu_seconds[step] = min(self._cpu_seconds.get(step, math.inf), cpu_seconds)
        return result
