"""A call of a tool, as a model makes it or an example holds it.

Both forms for tools, the template's and the plain one, read a model's text into `ToolCall`s.
"""

import ast
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rllib_lite.base.python_text import parse_statements

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
"""What Python's parser and `ast.literal_eval` may raise for a model's text."""


@dataclass(frozen=True)
class ToolCall:
    """The name of a tool, and the arguments to call it with."""

    name: str
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()
    """Arguments that were given without a name, and for which none could be found."""

    @property
    def is_text(self) -> bool:
        """Whether the call can be tokenised again. An escape in JSON may give half a character."""
        written = json.dumps(self.as_json(), ensure_ascii=False)
        return written.encode(errors="replace").decode() == written

    def as_json(self) -> dict[str, Any]:
        """The call as an entry of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    @classmethod
    def from_json(cls, entry: object) -> "ToolCall | None":
        """Read an entry of `tool_calls`, or a bare name and arguments. None if it is neither."""
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict):
            return None
        keys = [key for key in ("arguments", "parameters", "args") if key in function]
        arguments = function[keys[0]] if keys else {}
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except ValueError:
                return None
        if isinstance(function.get("name"), str) and isinstance(arguments, dict):
            return cls(function["name"], arguments)
        return None


Parsed = list[ToolCall | None]
"""The calls of one answer. None stands for a call that is malformed."""


def parameters_of(name: str, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The schema of each parameter of the tool `name`, in order. Empty if there is no such tool."""
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == name:
            schema = function.get("parameters") or {}
            return schema.get("properties") or {}
    return {}


class _WithJsonConstants(ast.NodeTransformer):
    """Reads `true`, `false` and `null` as JSON means them."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in _JSON_CONSTANTS:
            return ast.Constant(_JSON_CONSTANTS[node.id])
        return node


def python_calls(source: str) -> Parsed:
    """Read calls in Python's notation, a line for each or in a list. They are never run."""
    try:
        statements = _WithJsonConstants().visit(parse_statements(source.strip())).body
    except UNREADABLE:
        return [None]
    nodes: list[ast.AST] = []
    for statement in statements:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        nodes += value.elts if isinstance(value, ast.List) else [value]
    if not nodes:
        return [None]
    return [_python_call(node) for node in nodes]


def _python_call(node: ast.AST) -> ToolCall | None:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return None
    try:
        arguments = {str(named.arg): ast.literal_eval(named.value) for named in node.keywords}
        positional = tuple(ast.literal_eval(value) for value in node.args)
        json.dumps([arguments, positional])  # No template could show a set, or bytes.
    except UNREADABLE:
        return None
    return ToolCall(node.func.id, arguments, positional)
