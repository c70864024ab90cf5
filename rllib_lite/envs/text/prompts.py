"""The environment for the simplest case: a data set of prompts, and functions that score answers.

A run usually bypasses `Prompts.step`, and calls the reward functions side by side through
`grading.py`.
"""

from typing import Any

from rllib_lite.config.sections.language import CallsConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.base import TextEnv
from rllib_lite.envs.text.calls import Calls, Failure
from rllib_lite.envs.text.grading import Grading, reward_of
from rllib_lite.envs.text.messages import as_prompt, unquoted
from rllib_lite.envs.text.response import Response
from rllib_lite.envs.text.rewards import Named, Rewards
from rllib_lite.errors import InputError


class Prompts(TextEnv):
    """An environment whose episodes are one prompt and one answer.

    A run calls the reward functions side by side, and gives whole groups to those that take lists.
    If you wrap `Prompts` or override its `step`, they are called for one episode at a time.

    Args:
        reward: A function as module:function, a list of them, or a mapping from each to its weight.
        column: The column of the problems that holds the prompt, as text or as chat messages.
    """

    def __init__(self, reward: Named, column: str = "prompt") -> None:
        self.rewards = Rewards(reward)
        self.column = column
        self.response: Response | None = None
        """Set by a run before `step`, since the action is only the final answer."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Show the prompt of `options["problem"]`."""
        super().reset(seed=seed)
        problem = (options or {}).get("problem")
        if problem is None:
            raise InputError("Prompts needs a data set; set env.problems")
        prompt = unquoted(problem.get(self.column))
        if not isinstance(prompt, str | list):
            raise InputError(
                f"it has no text or messages in {self.column}; its columns are "
                f"{', '.join(problem)}. Name the right one in env.kwargs.column"
            )
        self.problem = problem | {self.column: prompt}
        self.response = None
        obs = prompt if isinstance(prompt, str) else as_prompt(prompt)
        return obs, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Score the answer `action` in this thread, which ends the episode."""
        response = self.response
        if response is None or response.answer != action:  # A wrapper may have changed it.
            response = Response.of_answer(action, self.problem, self.column)
        grading = Grading(self.rewards, Calls(CallsConfig(concurrency=0, retries=0)))
        submission = grading.submit(response)
        grading.finish()
        outcome = reward_of(self.rewards, submission)
        if isinstance(outcome, Failure):
            raise outcome.error
        reward, info = outcome
        return "", reward, True, False, info


def is_plain_prompts(unwrapped: object, factory: EnvFactory) -> bool:
    """Whether a step is nothing but the calls of the reward functions, so a run can make them."""
    return getattr(type(unwrapped), "step", None) is Prompts.step and not factory.wrappers
