"""The simplest case: a data set of prompts, and a function that scores an answer."""

from typing import Any

from rllib_lite.envs.text.base import TextEnv
from rllib_lite.errors import InputError
from rllib_lite.import_strings import import_callable


class Prompts(TextEnv):
    """One turn. `reward` names a `function(answer, problem)`, and `column` holds the prompt."""

    def __init__(self, reward: str, column: str = "prompt") -> None:
        self._reward, self._column = import_callable(reward, "env.kwargs.reward"), column

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        if (problem := (options or {}).get("problem")) is None:
            raise InputError("Prompts needs a data set; set env.problems")
        if not isinstance(prompt := problem.get(self._column), str):
            raise InputError(
                f"it has no text in {self._column}; its columns are {', '.join(problem)}. "
                "Name the right one in env.kwargs.column"
            )
        self._problem = problem
        return prompt, {}

    def step(self, action: str) -> tuple[str, Any, bool, bool, dict[str, Any]]:
        reward = self._reward(action, self._problem)
        is_verdict = isinstance(reward, bool) or str(getattr(reward, "dtype", "")).endswith("bool")
        return "", reward, True, False, {"success": reward} if is_verdict else {}
