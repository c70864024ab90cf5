"""A call of a tool, as a model makes it or an example holds it."""

import ast
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    positional: tuple[Any, ...] = ()
    """Arguments that were given without a name, and for which none could be found."""

    @property
    def is_text(self) -> bool:
        """Whether it can be tokenised again. An escape in JSON may give half of a character."""
        written = json.dumps(self.as_json(), ensure_ascii=False)
        return written.encode(errors="replace").decode() == written

    def as_json(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}

    @classmethod
    def from_json(cls, given: object) -> "ToolCall | None":
        """Read an entry of `tool_calls`, or a bare name and arguments. None if it is neither."""
        function = given.get("function", given) if isinstance(given, dict) else None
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
            return (function.get("parameters") or {}).get("properties") or {}
    return {}


class _WithJsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def python_calls(source: str) -> Parsed:
    """Read calls in Python's notation, a line for each or in a list. They are never run."""
    try:
        statements = _WithJsonConstants().visit(ast.parse(source.strip())).body
    except UNREADABLE:
        return [None]
    nodes: list[ast.AST] = []
    for statement in statements:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        nodes += value.elts if isinstance(value, ast.List) else [value]
    return [_python_call(node) for node in nodes] or [None]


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
