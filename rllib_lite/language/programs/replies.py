"""Turning sampled tokens into the message that a program gets: text, thoughts and tool calls.

A call that cannot be parsed, or that breaks what the API has promised of it, is left in the text.
The program then sees an answer without calls, and the reward judges that.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jsonschema
import referencing

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.chat.template import Chat, Tokens
from rllib_lite.language.conversation.format import ChatFormat
from rllib_lite.language.programs.api.exchange import ModelCall
from rllib_lite.language.tools.tool_call import Parsed, ToolCall

_CALL_ID_LENGTH = 9
"""Some templates insist on nine letters and digits."""
_PROMPT_END = 32
"""So many of a prompt's last tokens show whether it has opened the thoughts."""


class ReadAnswer(NamedTuple):
    """A sampled answer, taken apart."""

    message: Message
    text: str
    """All that was sampled, up to the end token or the stop text."""
    tool_calls: int
    """How many calls the answer makes or tries to make."""
    malformed_calls: int


def read_answer(
    chat_format: ChatFormat,
    call: ModelCall,
    prompt: Tokens,
    tokens: Sequence[int],
    stop_texts: Sequence[str],
    name: str,
) -> ReadAnswer:
    """Read the `tokens` that were sampled for `call` after `prompt`.

    The ids of the answer's tool calls derive from `name`, which no other answer of the episode has.
    """
    text = _text_of(chat_format.chat, tokens, stop_texts)
    prompt_end = chat_format.chat.decode(prompt[-_PROMPT_END:])
    tools = () if call.most_tool_calls == 0 else call.tools
    reply = chat_format.read(prompt_end, text, tools)
    malformed = _malformed_count(reply.calls, call)
    if malformed:
        message = chat_format.read(prompt_end, text, ()).as_message()
    else:
        message = reply.as_message()
    for position, entry in enumerate(message.get("tool_calls", ())):
        entry["id"] = hashlib.sha256(f"{name}/{position}".encode()).hexdigest()[:_CALL_ID_LENGTH]
        entry["function"]["arguments"] = _as_json(entry["function"]["arguments"])
    return ReadAnswer(message, text, len(reply.calls), malformed)


def _text_of(chat: Chat, tokens: Sequence[int], stop_texts: Sequence[str]) -> str:
    if tokens[-1] in chat.stops:
        return chat.decode(tokens[:-1])
    text = chat.decode(tokens)
    stop_positions = [text.index(stop) for stop in stop_texts if stop in text]
    return text[: min(stop_positions, default=len(text))]


def _malformed_count(tool_calls: Parsed, call: ModelCall) -> int:
    """How many of an answer's `tool_calls` cannot be handed to the program."""
    if call.most_tool_calls and len(tool_calls) > call.most_tool_calls:
        return len(tool_calls)
    return sum(not _is_well_formed(tool_call, call) for tool_call in tool_calls)


def _is_well_formed(tool_call: ToolCall | None, call: ModelCall) -> bool:
    """Whether a call names one of the tools and all its arguments, and fits a strict schema."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in call.tools}
    if tool_call is None or tool_call.positional or tool_call.name not in schemas:
        return False
    try:
        arguments = _as_json(tool_call.arguments)
    except ValueError:
        return False
    return tool_call.name not in call.strict_tools or _fits(arguments, schemas[tool_call.name])


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments` as the program reads them. Python's notation allows tuples, and numbers as keys.

    Raises `ValueError` for an infinite number, which JSON does not have.
    """
    return json.loads(json.dumps(arguments, allow_nan=False))


def _fits(arguments: dict[str, Any], schema: dict[str, Any]) -> bool:
    """Whether `arguments` fit `schema`. If that cannot be evaluated, the program has to check."""
    try:
        # With an empty registry, a schema's reference to a URL is not fetched.
        validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
        return validator.is_valid(arguments)
    except Exception:  # As with a pattern in JavaScript's notation.
        return True
