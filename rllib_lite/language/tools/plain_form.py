"""Tools for a model whose chat template has no form for them.

The prompt lists the tools, the model calls one with a line `CALL name("text", other=2)`, and the
results come back as a message of the user.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.chat.template import Schemas
from rllib_lite.language.tools.tool_call import Parsed, ToolCall, parameters_of, python_calls

_PYTHON_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool"}
_CALL = re.compile(r"^[^\S\n]*CALL\b", re.MULTILINE)


class PlainForm:
    """Describes tools in the prompt, and reads `CALL` lines. `TemplateForm` is the alternative."""

    def introduce(self, tools: Schemas) -> tuple[str, Schemas]:
        """Text to open the conversation with, and the tools to hand to the template."""
        lines = ["To use a tool, write CALL name(arguments). The tools:"]
        for tool in tools:
            function = tool.get("function", tool)
            parameters = parameters_of(function["name"], [tool])
            typed = [f"{name}: {_type_of(schema)}" for name, schema in parameters.items()]
            description = function.get("description", "")
            lines.append(f"{function['name']}({', '.join(typed)}): {description}")
        return "\n".join(lines), ()

    def read(self, text: str, tools: Schemas) -> tuple[str, Parsed]:
        """What an answer says before its calls, and those calls."""
        prose, *sources = _CALL.split(text)
        return prose, [_with_names(_first_call(source), tools) for source in sources]


def write_calls(tool_calls: Sequence[Message]) -> str:
    """A `CALL` line for each entry of a message's `tool_calls`."""
    lines = []
    for call in tool_calls:
        arguments = []
        for name, value in call["function"]["arguments"].items():
            shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
            arguments.append(f"{name}={shown}")
        lines.append(f"CALL {call['function']['name']}({', '.join(arguments)})")
    return "\n".join(lines)


def plain_results(results: Sequence[Message]) -> Message:
    """Tools' results as one message of the user."""
    lines = [f"Result: {result['content']}" for result in results]
    return {"role": "user", "content": "\n".join(lines)}


def _first_call(source: str) -> ToolCall | None:
    """A call may take several lines, or be followed by lines of prose."""
    first_line = source.strip().partition("\n")[0]
    return python_calls(source)[0] or python_calls(first_line)[0]


def _with_names(call: ToolCall | None, tools: Schemas) -> ToolCall | None:
    """`call` with a name for each of its positional arguments, if the tool has enough."""
    if call is None:
        return None
    names = list(parameters_of(call.name, tools))
    if len(call.positional) > len(names):
        return call
    named = dict(zip(names, call.positional, strict=False))
    return ToolCall(call.name, named | call.arguments)


def _type_of(schema: dict[str, Any]) -> str:
    """Python's name for a simple type, and the whole schema as JSON for any other."""
    is_simple = schema.keys() <= {"type", "title", "description", "default"}
    json_type = str(schema.get("type"))
    if is_simple and json_type in _PYTHON_TYPES:
        return _PYTHON_TYPES[json_type]
    return json.dumps(schema)
