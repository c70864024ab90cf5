"""The environment that is a user's own agent program: a function or a command.

It only says what to run and how to score it. `language/programs/` runs the program, and answers
its calls of the model.
"""

import shlex
from collections.abc import Sequence
from typing import Any, NoReturn

from rllib_lite.base.import_strings import is_import_string
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.envs.text.base import TextEnv
from rllib_lite.envs.text.rewards import Named, Rewards
from rllib_lite.errors import InputError


class Program(TextEnv):
    """An environment whose episodes are runs of a program that calls an OpenAI-compatible API.

    Args:
        reward: A function as module:function, a list of them, or a mapping from each to its weight.
        function: The program as module:function. It is called as `function(problem, llm)`, where
            `llm` has `base_url`, `api_key` and `model`, and it returns the answer.
        command: The program as a list of arguments. It reads the problem as JSON from standard
            input, and prints the answer.
    """

    def __init__(
        self, reward: Named, function: str | None = None, command: Sequence[str] | None = None
    ) -> None:
        if (function is None) == (command is None):
            raise InputError(
                "Program needs exactly one of env.kwargs.function, such as my_agent:solve, and "
                "env.kwargs.command, such as [node, agent.js]"
            )
        self.function = None if function is None else _checked_function(function)
        self.command = [] if command is None else _checked_command(command)
        self.rewards = Rewards(reward)

    @property
    def name(self) -> str:
        """The function or the command, for messages."""
        return self.function or f"`{shlex.join(self.command)}`"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> NoReturn:
        """Refuse, since a program drives its own episode."""
        raise InputError(
            "Program cannot be reset or wrapped, since the program drives its episode; give "
            "rllib_lite.envs.text.programs:Program as env.id"
        )


def makes_programs(factory: EnvFactory) -> bool:
    """Whether the environment of `factory` is `Program`."""
    return isinstance(factory.source, type) and issubclass(factory.source, Program)


def _checked_function(function: object) -> str:
    if not (isinstance(function, str) and is_import_string(function)):
        raise InputError(
            f"env.kwargs.function is {function!r:.80}; give module:function, such as my_agent:solve"
        )
    if function.startswith("__main__:"):
        raise InputError(
            f"env.kwargs.function is {function}, but each episode runs in a process of its own, "
            "which imports the function. Move it into a module, such as my_agent.py"
        )
    return function


def _checked_command(command: object) -> list[str]:
    if not (isinstance(command, list | tuple) and command):
        raise InputError(
            f"env.kwargs.command is {command!r:.80}. No shell reads it, so give a list of the "
            "program and its arguments, such as [node, agent.js]"
        )
    return [str(argument) for argument in command]
