"""Chat messages as users' files hold them."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from rllib_lite.errors import InputError

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where files and templates keep an assistant's thoughts. We use the first."""
_WEIGHT_KEYS = ("loss_mask", "weight")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def unquoted(cell: object) -> object:
    """A list of messages that a CSV file holds as JSON, or as pandas prints it."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and "role" in cell:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                found = parse(cell.strip())
                if isinstance(found, list) and all(isinstance(one, dict) for one in found):
                    return found
    return cell


def as_messages(value: object) -> list[Message]:
    """Each gets a `role`, and a `content` of text. Parquet's empty fields are dropped."""
    if not (isinstance(value, list | tuple) and value):
        raise InputError(f"{value!r:.80} is neither text nor a list of chat messages")
    return [_message(own) for own in value]


def as_prompt(value: object) -> list[Message]:
    if (messages := as_messages(value))[-1]["role"] != "user":
        raise InputError(
            f"its last message is the {messages[-1]['role']}'s; end a prompt with the user's"
        )
    return messages


def is_learned(message: Message) -> bool:
    """Whether it is an answer, and not marked as context by a `loss_mask` or `weight` of 0."""
    if message["role"] != "assistant":
        return False
    marks = {key: str(message[key]).strip().lower() for key in _WEIGHT_KEYS if key in message}
    for key, mark in marks.items():
        if mark not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise InputError(f"an answer's {key} is {mark:.40}; give 1 to learn it, or else 0")
    return not any(mark in ("0", "0.0", "false") for mark in marks.values())


def without_nulls(value: Any) -> Any:
    """`value` less the null fields with which Parquet pads its structs, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [without_nulls(inner) for inner in value]
    return value


def _message(given: object) -> Message:
    role = str(given.get("role")).strip().lower() if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or role not in _ROLES:
        raise InputError(
            f"{given!r:.80} is no chat message; give each a content, and a role of "
            + ", ".join(_ROLES)
        )
    message = without_nulls(given)
    has_other_parts = any(message.get(key) for key in ("tool_calls", *REASONING_KEYS))
    content = message.get("content", "" if has_other_parts else None)
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"a message's content is {content!r:.80}; only text can be read")
    return message | {"role": role, "content": content}


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
