"""How a model writes a tool call and is shown its result: its template's way, or a plain one."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rllib_lite.agents.language.chat import Chat, Schemas, common_length
from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError

_JSON = json.JSONDecoder()
_PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_NAME, _ABOUT, _RESULT = "probe_name", "probe_about", "probe_result"
_ARGUMENTS = {"key_one": "value_one", "key_two": "value_two"}
_ID = "call00000"
"""Nine letters or digits, as some templates insist."""
HELLO: Message = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()


Parsed = list[ToolCall | None]
"""None stands for a call that is malformed."""


class ToolForm(Protocol):
    def introduce(self, schemas: Schemas) -> tuple[str, Schemas]:
        """Text to open the conversation with, and the tools to hand to the template."""

    def write(self, calls: Sequence[ToolCall]) -> str: ...

    def parse(self, text: str) -> Parsed: ...

    def results(self, messages: Sequence[Message]) -> list[Message]:
        """Messages with the role `tool`, as the template takes them."""


def form_of(chat: Chat) -> ToolForm:
    """The template's own, if a trial shows that it keeps tools, calls and results."""
    with contextlib.suppress(InputError, ValueError):
        return TemplateForm(chat)
    return PlainForm()


class PlainForm:
    """A line `CALL name("text", other=2)`, which is parsed and never run."""

    def introduce(self, schemas: Schemas) -> tuple[str, Schemas]:
        lines = ["To use a tool, write CALL name(arguments). The tools:"]
        for tool in (schema.get("function", schema) for schema in schemas):
            parameters = (tool.get("parameters") or {}).get("properties") or {}
            typed = ", ".join(f"{name}: {_type_of(own)}" for name, own in parameters.items() if own)
            lines.append(f"{tool['name']}({typed}): {tool.get('description', '')}")
        return "\n".join(lines), ()

    def write(self, calls: Sequence[ToolCall]) -> str:
        def arguments(call: ToolCall) -> Iterator[str]:
            for name, value in call.arguments.items():
                shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
                yield f"{name}={shown}"

        return "\n".join(f"CALL {call.name}({', '.join(arguments(call))})" for call in calls)

    def parse(self, text: str) -> Parsed:
        return [self._call(part) for part in re.split(r"^\s*CALL\b", text, flags=re.MULTILINE)[1:]]

    def results(self, messages: Sequence[Message]) -> list[Message]:
        return [{"role": "user", "content": "\n".join(f"Result: {m['content']}" for m in messages)}]

    def _call(self, text: str) -> ToolCall | None:
        for source in (text.strip(), text.strip().partition("\n")[0]):
            with contextlib.suppress(
                SyntaxError, ValueError, TypeError, RecursionError, MemoryError
            ):
                match ast.parse(source, mode="eval").body:
                    case ast.Call(ast.Name(name), given, named):
                        arguments = {str(own.arg): ast.literal_eval(own.value) for own in named}
                        return ToolCall(name, arguments, tuple(map(ast.literal_eval, given)))
        return None


def _type_of(schema: dict[str, Any]) -> str:
    is_simple = schema.keys() <= {"type", "description", "default"}
    return (is_simple and _PYTHON_TYPES.get(str(schema.get("type")))) or json.dumps(schema)


class TemplateForm:
    """Learned from how the template writes a trial call. After some marker, that is one of:

    a JSON object with the name in it; the name and then JSON; the name and then tagged values.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat, trial = chat, ToolCall(_NAME, _ARGUMENTS)
        typed = {key: {"type": "string", "description": ""} for key in _ARGUMENTS}
        parameters = {"type": "object", "properties": typed, "required": [*typed]}
        tool = {"name": _NAME, "description": _ABOUT, "parameters": parameters}
        self._schemas = [{"type": "function", "function": tool}]
        said = {"role": "assistant", "content": (text := self.write([trial]))}
        result = self.results([{"role": "tool", "name": _NAME, "content": _RESULT}])
        # A later turn too, since earlier calls stay text, and some templates count roles.
        later = [{"role": "assistant", "content": "Answer"}, HELLO]
        chat.render([HELLO, said, *result, *later], tools=self._schemas)
        shown = chat.render([HELLO, said, *result], tools=self._schemas)
        if not (_ABOUT in shown and _RESULT in shown and _NAME in text):
            raise ValueError("the template drops tools, calls or results")
        before, _, after = text.partition(_NAME)
        self._has_name_inside = "{" in before
        before = before.partition("{")[0].rstrip().removesuffix("[").rstrip()
        self._marker = before[max(before.rfind("<"), before.rfind("["), 0) :]
        self._tagged = None if self._has_name_inside or "{" in after else _tagged_value(after)
        number = ToolCall(_NAME, {"key_one": 7})
        if self.parse(text) != [trial] or self.parse(self.write([number])) not in (
            [number],
            [ToolCall(_NAME, {"key_one": "7"})],
        ):
            raise ValueError("its calls cannot be read back")

    def introduce(self, schemas: Schemas) -> tuple[str, Schemas]:
        return "", schemas

    def write(self, calls: Sequence[ToolCall]) -> str:
        chat, tools = self._chat, self._schemas
        functions = ({"name": call.name, "arguments": call.arguments} for call in calls)
        made = [{"type": "function", "id": _ID, "function": own} for own in functions]
        answer = {"role": "assistant", "content": "", "tool_calls": made}
        prompt = chat.render([HELLO], tools=tools)
        text = chat.render([HELLO, answer], prompting=False, tools=tools)
        if not text.startswith(prompt):
            prompt = _shared_start(prompt, text).rpartition("\n")[0]
        ends = "|".join(re.escape(chat.decode([token])) for token in chat.stops - {None})
        return re.split(ends, text[len(prompt) :])[0].strip()

    def parse(self, text: str) -> Parsed:
        if self._marker:
            parts = text.split(self._marker)[1:]
        else:  # An answer that is other JSON is no call.
            text = self._chat.without_markers(text).strip()
            parts = [text] if text.startswith(("{", "[")) and '"name"' in text else []
        return [call for part in parts for call in self._calls(part.strip())]

    def results(self, messages: Sequence[Message]) -> list[Message]:
        return [message | {"tool_call_id": _ID} for message in messages]

    def _calls(self, text: str) -> Parsed:
        with contextlib.suppress(ValueError, RecursionError):
            if self._has_name_inside:
                found = _JSON.raw_decode(text)[0]
                return [*map(call_in, found if isinstance(found, list) else [found])] or [None]
            if name := re.match(r"[\w.-]+", text):
                if self._tagged:
                    return [ToolCall(name[0], dict(self._tagged.findall(text, name.end())))]
                arguments = _JSON.raw_decode(text, text.index("{"))[0]
                return [ToolCall(name[0], arguments)]
        return [None]


def _tagged_value(text: str) -> re.Pattern[str]:
    """What finds each argument's name and value. `text` follows the trial call's name."""
    start, between, joint, _, end = re.split(
        "|".join(map("{}|{}".format, _ARGUMENTS, _ARGUMENTS.values())), text
    )
    opens = _shared_start(start[::-1], joint[::-1])[::-1].split()[-1:]
    closes = _shared_start(joint, end).split()[:1]
    if not (opens and closes):
        raise ValueError("values are not set off")
    between = r"\s*".join(map(re.escape, between.split()))
    return re.compile(rf"(?s){re.escape(opens[0])}(\w+){between}\n?(.*?)\n?{re.escape(closes[0])}")


def _shared_start(one: str, other: str) -> str:
    return one[: common_length(one, other)]


def call_in(given: object) -> ToolCall | None:
    """A call as JSON, from a model or from a user's file."""
    if isinstance(given, dict) and isinstance(own := given.get("function", given), dict):
        name, arguments = own.get("name"), own.get("arguments", own.get("parameters", {}))
        with contextlib.suppress(ValueError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(name, str) and isinstance(arguments, dict):
                return ToolCall(name, {k: v for k, v in arguments.items() if v is not None})
    return None
