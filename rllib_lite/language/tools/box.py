"""Users' Python functions as tools: their JSON schemas, and the result of a model's call.

A call that goes wrong never stops a run. The model gets an error message as the result, and the
episode's counts record it.
"""

import contextlib
import copy
import inspect
import json
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any

import pydantic

from rllib_lite.base.import_strings import import_callable
from rllib_lite.envs.text.calls import Calls, Failure, Pending, UserCall
from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.language.tools.tool_call import Parsed, ToolCall

COUNTS = ("tool_calls", "malformed_calls", "unknown_calls", "failed_calls")
"""The counts that `Toolbox.answer` keeps for an episode."""
_PROBLEM = "problem"
"""A parameter of this name gets the episode's row, and the model is not told of it."""
_ARGUMENT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError)
"""Errors that are put down to the call's arguments, so that it is not retried."""


class _Tool:
    """The function that `name` imports, with a schema from its signature and its docstring."""

    def __init__(self, name: str) -> None:
        self.function = import_callable(name, "language.tools")
        qualified_name = name.rpartition(":")[2]
        self.name = qualified_name.rpartition(".")[2]
        try:
            parameters = dict(inspect.signature(self.function, eval_str=True).parameters)
            self._takes_problem = parameters.pop(_PROBLEM, None) is not None
            self._arguments_model = _arguments_model(self.name, list(parameters.values()))
            schema = self._arguments_model.model_json_schema()
        except (pydantic.PydanticUserError, NameError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the tool {name} cannot be described ({cause:.200}); give it named parameters, "
                "with types that JSON has"
            ) from None
        self._names = list(parameters)
        self._optional = {
            parameter.name
            for parameter in parameters.values()
            if parameter.default is not parameter.empty
        }

        description = inspect.getdoc(self.function)
        if not description:
            raise InputError(f"the tool {name} has no docstring; write one for the model to read")
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["additionalProperties"]
        described = {"name": self.name, "description": description, "parameters": schema}
        self.schema = {"type": "function", "function": described}

    def call(self, call: ToolCall, problem: Mapping[str, Any] | None) -> UserCall:
        """The model's `call`, ready to be made. Raises `ValueError` if its arguments do not fit."""
        if len(call.positional) > len(self._names):
            raise ValueError(f"{self.name} takes ({', '.join(self._names)})")
        by_name = dict(zip(self._names, call.positional, strict=False)) | call.arguments
        # Models write null for an argument that they mean to leave at its default.
        by_name = {
            name: value
            for name, value in by_name.items()
            if value is not None or name not in self._optional
        }
        try:
            validated = self._arguments_model.model_validate(by_name)
        except pydantic.ValidationError as error:
            raise ValueError(_findings(error)) from None
        arguments = dict(zip(self._names, dict(validated).values(), strict=True))
        if self._takes_problem:
            arguments[_PROBLEM] = copy.deepcopy(problem)
        return UserCall(self.function, partial(self.function, **arguments), _ARGUMENT_ERRORS)


def _findings(error: pydantic.ValidationError) -> str:
    """Each wrong argument and what is wrong with it, on one line."""
    findings = []
    for finding in error.errors():
        location = ".".join(str(part) for part in finding["loc"])
        findings.append(f"{location}: {finding['msg']}")
    return "; ".join(findings)


def _arguments_model(
    name: str, parameters: Sequence[inspect.Parameter]
) -> type[pydantic.BaseModel]:
    """A pydantic model with a field for each parameter, in order."""
    fields: dict[str, Any] = {
        f"field_{index}": _field(parameter) for index, parameter in enumerate(parameters)
    }
    rules = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model(name, __config__=rules, **fields)


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """The type and the field for a parameter. One without an annotation takes a string.

    Its name is an alias, since pydantic keeps names such as `json` and `schema` for itself.
    """
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ValueError(f"it takes {parameter}")
    kind = str if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return kind, pydantic.Field(default, alias=parameter.name)


class Toolbox:
    """The tools that `names` give as module:function. Results are cut off after `most_chars`."""

    def __init__(self, names: Sequence[str], most_chars: int) -> None:
        tools = [_Tool(name) for name in names]
        self._tools = {tool.name: tool for tool in tools}
        self._most_chars = most_chars
        if len(self._tools) < len(names):
            raise InputError("two of language.tools have the same name; rename one")
        self.schemas = [tool.schema for tool in self._tools.values()]

    def answer(
        self,
        tool_calls: Parsed,
        calls: Calls,
        problem: Mapping[str, Any] | None,
        counts: Counter[str],
    ) -> Generator[None, Any, list[Message]]:
        """Make the calls of one answer, and return a message with the result of each.

        It yields once when the calls are under way, so that other episodes can start theirs.

        Args:
            tool_calls: The calls that the model made.
            calls: What runs them.
            problem: The episode's row, for tools that have a parameter `problem`.
            counts: The episode's counts, to whose `COUNTS` these calls are added.
        """
        pending_results = [self._start(call, calls, problem, counts) for call in tool_calls]
        yield
        messages = []
        for call, wait_for_result in zip(tool_calls, pending_results, strict=True):
            content = self._content(wait_for_result(), counts)
            name = call.name if call else ""
            messages.append({"role": "tool", "name": name, "content": content})
        return messages

    def _start(
        self,
        call: ToolCall | None,
        calls: Calls,
        problem: Mapping[str, Any] | None,
        counts: Counter[str],
    ) -> Pending:
        """Start `call`. If it cannot be made, its result is a message that says why."""
        counts["tool_calls"] += 1
        if call and call.name not in self._tools:
            counts["unknown_calls"] += 1
            refusal = f"Error: there is no tool {call.name}. There are {', '.join(self._tools)}."
            return lambda: refusal
        try:
            if not call:
                raise ValueError("it cannot be read")
            return calls.start(self._tools[call.name].call(call, problem))
        except ValueError as error:
            counts["malformed_calls"] += 1
            refusal = f"Error: the call is malformed: {error}."
            return lambda: refusal

    def _content(self, result: object, counts: Counter[str]) -> str:
        """The text that the model is shown for a call's `result`."""
        text = _as_text(result)
        if isinstance(text, Failure):
            counts["failed_calls"] += 1
            text = redacted(f"Error: {type(text.error).__name__}: {text.error}")
        if len(text) > self._most_chars:
            text = text[: self._most_chars] + " [cut off]"
        return text.encode(errors="replace").decode()  # Half a character cannot be tokenised.


def _as_text(value: object) -> str | Failure:
    if isinstance(value, str | Failure):
        return value
    with contextlib.suppress(Exception):
        return json.dumps(value, default=str, ensure_ascii=False)
    try:
        return str(value)
    except Exception as error:  # Such as a number with too many digits.
        return Failure(error)
