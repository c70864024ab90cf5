"""What a program asks of the model and what it gets back, whichever API it speaks.

`chat.py` and `responses.py` translate between these types and OpenAI's JSON.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rllib_lite.envs.text.messages import Message


class Refusal(Exception):
    """A request that is answered with one of OpenAI's errors.

    Args:
        message: The cause and the way out.
        param: The request's field that is at fault, if one is.
        code: OpenAI's name for the error, such as context_length_exceeded.
        status: The HTTP status.
    """

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    def as_json(self) -> dict[str, Any]:
        """The body of the error's response."""
        error = {"message": str(self), "type": "invalid_request_error"}
        return {"error": error | {"param": self.param, "code": self.code}}


@dataclass(frozen=True)
class ModelCall:
    """One request for the model's next message."""

    messages: Sequence[Message]
    """The conversation. Contents are text, and a tool call's arguments are a dict."""
    tools: Sequence[dict[str, Any]] = ()
    """The tools' schemas, as chat templates take them."""
    strict_tools: frozenset[str] = frozenset()
    """The tools whose calls the program has been promised to fit their schema."""
    most_tool_calls: int | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    choice_count: int = 1
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The request's wishes for what the run decides, such as `temperature`."""

    @cached_property
    def history_digests(self) -> list[str]:
        """For each message, a digest of the tools and of the conversation up to and with it."""
        digest = _digest_of(self.tools)
        digests = []
        for message in self.messages:
            digest = continued_digest(digest, message)
            digests.append(digest)
        return digests

    @cached_property
    def digest(self) -> str:
        """Equal for two calls that ask for the same."""
        limits = [self.most_tool_calls, self.stop, self.max_tokens, self.choice_count]
        return _digest_of([self.history_digests[-1], limits, self.sampling])


@dataclass(frozen=True)
class Choice:
    """One sampled answer to a call."""

    message: Message
    """An assistant's message, with any `reasoning_content` and `tool_calls`."""
    is_cut: bool
    """Whether a limit on tokens ended it."""
    token_count: int


@dataclass(frozen=True)
class Completion:
    """The answers to a call. Its `id` is the same each time that the episode is played."""

    id: str
    choices: Sequence[Choice]
    prompt_tokens: int

    @property
    def answer_tokens(self) -> int:
        """The number of tokens in all choices."""
        return sum(choice.token_count for choice in self.choices)


def continued_digest(history: str, message: Message) -> str:
    """The digest of a conversation that has the digest `history`, and then `message`.

    It ignores what clients change in an answer before they send it back: the space round its text,
    its thoughts, the ids of its tool calls, and how their arguments are serialised.
    """
    content = message["content"]
    speaker = [message["role"], message.get("name"), message.get("call_position")]
    if message["role"] == "assistant":
        content = content.strip()
        speaker = ["assistant"]
    calls = [_in_one_spelling(call["function"]) for call in message.get("tool_calls", ())]
    return _digest_of([history, speaker, content, calls])


def _in_one_spelling(value: Any) -> Any:
    """`value` with 1.0 as 1, which JavaScript cannot tell apart."""
    if isinstance(value, dict):
        return {key: _in_one_spelling(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_in_one_spelling(inner) for inner in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
