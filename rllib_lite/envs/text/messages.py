"""Chat messages as users' files hold them."""

import ast
import contextlib
import json
from collections.abc import Mapping
from typing import Any

from rllib_lite.errors import InputError

Message = dict[str, Any]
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


def _message(given: object) -> Message:
    role = str(given.get("role")).strip().lower() if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or role not in _ROLES:
        raise InputError(
            f"{given!r:.80} is no chat message; give each a content, and a role of "
            + ", ".join(_ROLES)
        )
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"a message's content is {content!r:.80}; only text can be read")
    return message | {"role": role, "content": content}


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
