"""The simplest case: a data set of prompts, and functions that score an answer."""

from typing import Any

from rllib_lite.config.language import CallsConfig
from rllib_lite.envs.text.base import TextEnv
from rllib_lite.envs.text.calls import Calls, Failure
from rllib_lite.envs.text.messages import as_prompt, unquoted
from rllib_lite.envs.text.rewards import Named, Rewards
from rllib_lite.errors import InputError


class Prompts(TextEnv):
    """One answer. `column` holds the prompt, as text or as chat messages.

    Unless it is wrapped or `step` is overridden, a player makes the calls of `rewards` itself,
    side by side with those of other episodes.
    """

    def __init__(self, reward: Named, column: str = "prompt") -> None:
        self.rewards, self._column = Rewards(reward, column), column

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if (problem := (options or {}).get("problem")) is None:
            raise InputError("Prompts needs a data set; set env.problems")
        if not isinstance(prompt := unquoted(problem.get(self._column)), str | list):
            raise InputError(
                f"it has no text or messages in {self._column}; its columns are "
                f"{', '.join(problem)}. Name the right one in env.kwargs.column"
            )
        self.problem = problem | {self._column: prompt}
        return prompt if isinstance(prompt, str) else as_prompt(prompt), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        calls = Calls(CallsConfig(concurrency=0, retries=0))
        results = [calls.start(call)() for call in self.rewards.calls(action, self.problem)]
        for failure in (own for own in results if isinstance(own, Failure)):
            raise failure.error
        reward, info = self.rewards.total(results)
        return "", reward, True, False, info
