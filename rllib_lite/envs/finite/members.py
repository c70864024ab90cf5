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
    """The outcome of one step. `final_obs` is set only if the step ended the episode."""

    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    final_obs: Any = None

    @property
    def done(self) -> bool:
        """Whether the episode ended, in either way."""
        return self.terminated or self.truncated


@dataclass
class StepReply:
    """An environment's answer to a reset or a step. The default says that it is exhausted."""

    live: bool = False
    """Whether the environment awaits an action."""
    obs: Any = None
    """The observation to act on next, unless it is in shared memory."""
    reset_info: dict[str, Any] = field(default_factory=dict)
    step: Transition | None = None


@dataclass
class EnvRunner:
    """Carries out one command at a time. The environment is made by the command `make`."""

    index: int
    env_fn: EnvFn
    nan_sentinel: bool
    """Whether an observation that passes `check_nan_observation` counts as `Exhausted`."""
    shared: Any = None
    """Shared memory for the observations of all environments, if the backend uses it."""
    env: Any = None

    def run(self, command: str, *args: Any) -> Any:
        """Call the method named `command`. A failure becomes an error with the index in it."""
        try:
            return getattr(self, command)(*args)
        except FAILURES as error:
            raise env_error(f"running {command}", error, f"environment {self.index}") from error

    def make(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        """Make the environment, and return its observation space and action space."""
        self.env = self.env_fn()
        return self.env.observation_space, self.env.action_space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> StepReply:
        """Begin an episode, unless the environment is exhausted."""
        try:
            obs, info = self.env.reset(seed=seed, options=options)
        except Exhausted:
            return StepReply()
        reply = self._reply_with(obs)
        if reply.live and info:
            reply.reset_info = info
        return reply

    def step(self, action: Any) -> StepReply:
        """Take one step, and reset at once if it ends the episode."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = float(np.asarray(reward).item())
        step = Transition(reward, bool(terminated), bool(truncated), info or {})
        if step.done:
            # Copies, since a reset may write into the same objects.
            step.final_obs, step.info = copy.deepcopy((obs, info))
            reply = self.reset()
            reply.step = step
            return reply
        reply = self._reply_with(obs)
        if reply.live:  # A step that gives the sentinel in mid-episode does not count.
            reply.step = step
        return reply

    def close(self) -> None:
        """Close the environment, if it was made."""
        if self.env is not None:
            self.env.close()

    def _reply_with(self, obs: Any) -> StepReply:
        if self.nan_sentinel and check_nan_observation(obs):
            return StepReply()
        if self.shared is None:
            return StepReply(live=True, obs=obs)
        write_to_shared_memory(self.env.observation_space, self.index, obs, self.shared)
        return StepReply(live=True)
