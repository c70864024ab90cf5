"""Timing an environment's steps during the trial, for choosing the number of collectors."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym

from rllib_lite.agents.base import StepCost

T = TypeVar("T")
USUAL_EPISODE_STEPS = 100
"""The guess at an episode's length, if none has ended in the trial."""


class LeastTimes:
    """The least time that each step of an episode has taken, in all replays of it.

    That leaves out what a first call loads, and the moments in which other processes had the core.
    """

    def __init__(self) -> None:
        # By the number of the step.
        self.seconds: dict[int, float] = {}
        self.cpu_seconds: dict[int, float] = {}

    def timed(self, step: int, call: Callable[[], T]) -> T:
        """Return `call()`, which plays `step`, and note how long it took."""
        cpu_before = time.thread_time()
        before = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - before
        cpu_seconds = min(time.thread_time() - cpu_before, seconds)
        self.seconds[step] = min(self.seconds.get(step, math.inf), seconds)
        self.cpu_seconds[step] = min(self.cpu_seconds.get(step, math.inf), cpu_seconds)
        return result


class TimedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Times an environment that plays the start of the same episode again and again."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._steps = 0
        self._times = LeastTimes()

    def reset(self, **options: Any) -> Any:
        """Reset the environment, and note how long that took, as step 0."""
        self._steps = 0
        return self._times.timed(0, partial(self.env.reset, **options))

    def step(self, action: Any) -> Any:
        """Step the environment, and note how long that took."""
        self._steps += 1
        return self._times.timed(self._steps, partial(self.env.step, action))

    def step_cost(self, *, has_ended: bool, steps_per_call: int) -> StepCost:
        """The cost of one step, by all that has been played so far.

        Args:
            has_ended: Whether the last episode was played to its end.
            steps_per_call: How many environments a run is going to step with one call.
        """
        episode_steps = self._steps if has_ended else USUAL_EPISODE_STEPS

        def per_step(times: dict[int, float]) -> float:
            reset, *steps = times.values()
            return (sum(steps) / len(steps) + reset / episode_steps) / steps_per_call

        times = self._times
        return StepCost(per_step(times.seconds), per_step(times.cpu_seconds), episode_steps)
