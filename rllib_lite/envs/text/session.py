"""One episode of a text environment, with every result checked against the contract.

A `Session` turns the environment's errors into messages that name the episode. It also keeps the
actions, so that the episode can be replayed in a new environment after an error.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_lite.envs.contract import ContractViolation, Info, number, unpacked
from rllib_lite.envs.factory import env_error
from rllib_lite.envs.slots import episode_name
from rllib_lite.envs.text.calls import Failure
from rllib_lite.envs.text.grading import Submission, reward_of
from rllib_lite.envs.text.messages import Message, as_prompt
from rllib_lite.envs.text.prompts import Prompts
from rllib_lite.envs.text.rewards import Rewards
from rllib_lite.errors import FAILURES, InputError
from rllib_lite.problems.table import Problem


class Session:
    """An episode in `env`, which is reset when the session is made.

    The attributes `obs`, `reward`, `terminated`, `truncated` and `info` hold the latest results,
    and `legal` the latest `info["legal_actions"]`.

    Args:
        env: The text environment.
        seed: The seed of the reset.
        problem: The problem to reset with, if the run has problems.
        noise_seed: Seeds all randomness after the reset, so that a group shares only its start.
    """

    def __init__(self, env: Any, seed: int, problem: Problem | None, noise_seed: int) -> None:
        self._env = env
        self._seed = seed
        self._problem = copy.deepcopy(problem)  # The environment may change its row.
        self._noise_seed = noise_seed
        self._actions: list[str] = []
        """The actions that have been taken without an error."""
        self._steps = 0
        self.name = episode_name(seed, problem)
        self.legal: list[str] = []
        self.info: Info = {}
        self.reward = 0.0
        self.terminated = False
        self.truncated = False
        options = {"options": {"problem": problem.row}} if problem else {}
        self._call("reset", lambda: env.reset(seed=seed, **options))
        self.instructions = str(self.info.get("instructions", ""))
        env.unwrapped.np_random = np.random.default_rng(noise_seed)
        self.prompts = env.unwrapped if isinstance(env.unwrapped, Prompts) else None
        """The environment, if it is `Prompts`. There, even an empty answer is an action."""

    def step(self, action: str) -> float:
        """Take `action` and return the reward, which is NaN if the environment gave None."""
        self._steps += 1
        self._call("step", lambda: self._env.step(action))
        self._actions.append(action)
        return self.reward

    def take_grade(self, submission: Submission) -> float:
        """End an episode of `Prompts` with the reward of a graded `submission`, without a step."""
        prompts = self.prompts
        assert prompts is not None
        self._steps = 1
        self.terminated = True
        self.reward, self.info = grade_of(prompts.rewards, submission, self.name)
        return self.reward

    def replayed_in(self, env: Any) -> "Session | None":
        """Replay this episode up to its last good step in `env`. None if it turns out otherwise."""
        replay = Session(env, self._seed, copy.deepcopy(self._problem), self._noise_seed)
        for action in self._actions:
            replay.step(action)
        return replay if replay.obs == self.obs else None

    def _call(self, method: str, call: Callable[[], object]) -> None:
        """Make the `call` of the environment's `method`, reset or step, and record its result."""
        try:
            result = call()
        except ContractViolation as breach:
            raise breach.in_episode(method, self.name, self._steps) from None
        except InputError as error:
            raise InputError(f"the episode with {self.name} cannot be played: {error}") from None
        except FAILURES as error:
            raise env_error(f"running {method} in the episode with {self.name}", error) from error
        try:
            self._record(*unpacked(method, result))
        except ContractViolation as breach:
            raise breach.in_episode(method, self.name, self._steps) from None

    def _record(self, obs: object, *rest: Any) -> None:
        """Check and keep a result. `rest` is the info, after a step's reward and two end flags."""
        is_chat = isinstance(obs, list) and not self._steps
        if not (is_chat or isinstance(obs, str)):
            raise ContractViolation(
                f"gave the observation {obs!r:.200}; a language model needs a string"
            )
        self.obs: str | list[Message] = obs if isinstance(obs, str) else as_prompt(obs)
        *outcome, info = rest
        self.info = info
        if outcome:
            reward, terminated, truncated = outcome
            self.reward = math.nan if reward is None else number("reward", reward)
            self.terminated = bool(number("terminated", terminated))
            self.truncated = bool(number("truncated", truncated))
        legal = self.info.get("legal_actions")
        if legal is None:
            return
        is_list = isinstance(legal, list | tuple | np.ndarray)
        if not (is_list and all(isinstance(action, str) and action for action in legal)):
            raise ContractViolation(
                f"gave info['legal_actions'] as {legal!r:.80}; give a list of strings"
            )
        self.legal = list(legal)


def grade_of(rewards: Rewards, submission: Submission, episode: str) -> tuple[float, Info]:
    """A graded submission's reward and info. Its errors name the `episode`."""
    try:
        outcome = reward_of(rewards, submission)
    except ContractViolation as breach:
        raise breach.in_episode("step", episode, 1) from None
    if isinstance(outcome, Failure):
        raise env_error(f"scoring the episode with {episode}", outcome.error, "the reward function")
    return outcome
