"""Users' Python functions as tools: their schemas, and what a call comes to."""

import contextlib
import copy
import inspect
import json
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

import pydantic

from rllib_lite.base.import_strings import import_callable
from rllib_lite.envs.text.calls import Calls, Failure, UserCall
from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError
from rllib_lite.errors.redaction import redacted
from rllib_lite.language.tools.tool_call import Parsed, ToolCall

COUNTS = ("tool_calls", "malformed_calls", "unknown_calls", "failed_calls")
_PROBLEM = "problem"
"""A parameter of this name gets the episode's row, and the model is not told of it."""
_OF_ARGUMENTS = (ValueError, TypeError, LookupError, ArithmeticError)


class _Tool:
    def __init__(self, name: str) -> None:
        self.function = function = import_callable(name, "language.tools")
        self.name = name.rpartition(":")[2].rpartition(".")[2]
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self._takes_problem = bool(parameters.pop(_PROBLEM, None))
            self._names = [*parameters]
            self._optional = {name for name, p in parameters.items() if p.default is not p.empty}
            fields: dict[str, Any] = {
                f"field_{n}": _field(p) for n, p in enumerate(parameters.values())
            }
            rules = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = pydantic.create_model(self.name, __config__=rules, **fields)
            schema = self._arguments.model_json_schema()
        except (pydantic.PydanticUserError, NameError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the tool {name} cannot be described ({cause:.200}); give it named parameters, "
                "with types that JSON has"
            ) from None
        if not (about := inspect.getdoc(function)):
            raise InputError(f"the tool {name} has no docstring; write one for the model to read")
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["additionalProperties"]
        described = {"name": self.name, "description": about, "parameters": schema}
        self.schema = {"type": "function", "function": described}

    def call(self, call: ToolCall, problem: Mapping[str, Any] | None) -> UserCall:
        """Raises `ValueError` if the arguments do not fit."""
        if len(call.positional) > len(self._names):
            raise ValueError(f"{self.name} takes ({', '.join(self._names)})")
        given = dict(zip(self._names, call.positional, strict=False)) | call.arguments
        # Models write null for an argument that they mean to leave at its default.
        given = {k: v for k, v in given.items() if v is not None or k not in self._optional}
        try:
            checked = self._arguments.model_validate(given)
        except pydantic.ValidationError as error:
            findings = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(findings)) from None
        arguments = dict(zip(self._names, dict(checked).values(), strict=True))
        arguments |= {_PROBLEM: copy.deepcopy(problem)} if self._takes_problem else {}
        return UserCall(self.function, partial(self.function, **arguments), _OF_ARGUMENTS)


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Under an alias, since pydantic keeps names such as `json` and `schema` for itself."""
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise ValueError(f"it takes {parameter}")
    kind = str if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    return kind, pydantic.Field(default, alias=parameter.name)


class Toolbox:
    def __init__(self, names: Sequence[str], most_chars: int) -> None:
        self._tools, self._most_chars = {tool.name: tool for tool in map(_Tool, names)}, most_chars
        if len(self._tools) < len(names):
            raise InputError("two of language.tools have the same name; rename one")
        self.schemas = [tool.schema for tool in self._tools.values()]

    def answer(
        self, made: Parsed, calls: Calls, problem: Mapping[str, Any] | None, counts: Counter[str]
    ) -> Generator[None, Any, list[Message]]:
        """A message for each call. Yields once they are under way, for others to start theirs."""
        started = [self._start(call, calls, problem, counts) for call in made]
        yield
        messages = []
        for call, result in zip(made, started, strict=True):
            if isinstance(
                text := _as_text(result if isinstance(result, str) else result()), Failure
            ):
                counts["failed_calls"] += 1
                text = redacted(f"Error: {type(text.error).__name__}: {text.error}")
            text = text[: self._most_chars] + " [cut off]" * (len(text) > self._most_chars)
            text = text.encode(errors="replace").decode()
            messages.append({"role": "tool", "name": call.name if call else "", "content": text})
        return messages

    def _start(
        self,
        call: ToolCall | None,
        calls: Calls,
        problem: Mapping[str, Any] | None,
        counts: Counter[str],
    ) -> str | Callable[[], Any]:
        counts["tool_calls"] += 1
        if call and call.name not in self._tools:
            counts["unknown_calls"] += 1
            return f"Error: there is no tool {call.name}. There are {', '.join(self._tools)}."
        try:
            if not call:
                raise ValueError("it cannot be read")
            return calls.start(self._tools[call.name].call(call, problem))
        except ValueError as error:
            counts["malformed_calls"] += 1
            return f"Error: the call is malformed: {error}."


def _as_text(value: object) -> str | Failure:
    if isinstance(value, str | Failure):
        return value
    with contextlib.suppress(Exception):
        return json.dumps(value, default=str, ensure_ascii=False)
    try:
        return str(value)
    except Exception as error:  # Such as a number with too many digits.
        return Failure(error)
