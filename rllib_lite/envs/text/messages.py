"""Reading chat messages from users' files, and bringing them into one shape.

A message is a dict with a `role` and a `content` of text. Prompts and example conversations both
come through here.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.base.python_text import parse_literal
from rllib_lite.errors import InputError

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where files and templates keep an assistant's thoughts. We use the first."""
_WEIGHT_KEYS = ("loss_mask", "weight")
_ZERO_WEIGHTS = ("0", "0.0", "false")
_UNIT_WEIGHTS = ("1", "1.0", "true")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def unquoted(cell: object) -> object:
    """The messages that a CSV cell holds as JSON or as pandas prints them. Else the cell itself."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and "role" in cell:
        for parse in (json.loads, parse_literal):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                parsed = parse(cell.strip())
                if isinstance(parsed, list) and all(isinstance(item, dict) for item in parsed):
                    return parsed
    return cell


def as_messages(value: object) -> list[Message]:
    """Check a list of messages, and give each a `role` and a `content` of text.

    Parquet's empty fields are dropped.
    """
    if not (isinstance(value, list | tuple) and value):
        raise InputError(f"{value!r:.80} is neither text nor a list of chat messages")
    return [_message(item) for item in value]


def as_prompt(value: object) -> list[Message]:
    """The checked messages of a prompt, the last of which must be the user's."""
    messages = as_messages(value)
    last_role = messages[-1]["role"]
    if last_role != "user":
        raise InputError(f"its last message is the {last_role}'s; end a prompt with the user's")
    return messages


def is_learned(message: Message) -> bool:
    """Whether `message` is an answer that no `loss_mask` or `weight` of 0 marks as context."""
    if message["role"] != "assistant":
        return False
    marks = {key: str(message[key]).strip().lower() for key in _WEIGHT_KEYS if key in message}
    for key, mark in marks.items():
        if mark not in _ZERO_WEIGHTS + _UNIT_WEIGHTS:
            raise InputError(f"an answer's {key} is {mark:.40}; give 1 to learn it, or else 0")
    return not any(mark in _ZERO_WEIGHTS for mark in marks.values())


def are_tool_results(messages: Sequence[Message]) -> bool:
    """Whether there are `messages`, and each is the result of a tool."""
    return {message["role"] for message in messages} == {"tool"}


def without_nulls(value: Any) -> Any:
    """`value` less the null fields with which Parquet pads its structs, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def _message(raw: object) -> Message:
    role = str(raw.get("role")).strip().lower() if isinstance(raw, Mapping) else None
    if not isinstance(raw, Mapping) or role not in _ROLES:
        raise InputError(
            f"{raw!r:.80} is no chat message; give each a content, and a role of "
            + ", ".join(_ROLES)
        )
    message = without_nulls(raw)
    has_other_parts = any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    content = message.get("content", "" if has_other_parts else None)
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"a message's content is {content!r:.80}; only text can be read")
    return message | {"role": role, "content": content}


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
