"""One environment of a `FiniteVectorEnv`, in whichever process it lives."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import write_to_shared_memory

from rllib_lite.envs.factory import env_error
from rllib_lite.envs.sentinels import check_nan_observation
from rllib_lite.errors import FAILURES

EnvFn = Callable[[], gym.Env[Any, Any]]


class Exhausted(Exception):
    """Raised from an environment's `reset` when its share of the data has run out."""


@dataclass
class Transition:
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    final_obs: Any = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


@dataclass
class StepReply:
    live: bool = False
    obs: Any = None
    """What to act on next, unless it is in shared memory."""
    reset_info: dict[str, Any] = field(default_factory=dict)
    step: Transition | None = None


@dataclass
class EnvRunner:
    """Carries out one command at a time. The environment is made by the command `make`."""

    index: int
    env_fn: EnvFn
    nan_sentinel: bool
    shared: Any = None
    env: Any = None

    def run(self, command: str, *args: Any) -> Any:
        try:
            return getattr(self, command)(*args)
        except FAILURES as error:
            raise env_error(f"running {command}", error, f"environment {self.index}") from error

    def make(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        self.env = self.env_fn()
        return self.env.observation_space, self.env.action_space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> StepReply:
        try:
            obs, info = self.env.reset(seed=seed, options=options)
        except Exhausted:
            return StepReply()
        reply = self._showing(obs)
        reply.reset_info = info if reply.live and info else {}
        return reply

    def step(self, action: Any) -> StepReply:
        obs, reward, terminated, truncated, info = self.env.step(action)
        step = Transition(
            float(np.asarray(reward).item()), bool(terminated), bool(truncated), info or {}
        )
        if step.done:
            # Copies, since a reset may write into the same objects.
            step.final_obs, step.info = copy.deepcopy((obs, info))
        reply = self.reset() if step.done else self._showing(obs)
        reply.step = step if step.done or reply.live else None
        return reply

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _showing(self, obs: Any) -> StepReply:
        if self.nan_sentinel and check_nan_observation(obs):
            return StepReply()
        if self.shared is None:
            return StepReply(live=True, obs=obs)
        write_to_shared_memory(self.env.observation_space, self.index, obs, self.shared)
        return StepReply(live=True)
