"""The shape in which a chat template wants its messages.

Our messages have text as `content`, thoughts as `reasoning_content`, and a mapping as a call's
`arguments`. A template that expects another shape may drop the text without a word.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rllib_lite.envs.text.messages import Message
from rllib_lite.language.chat import probes


@dataclass(frozen=True)
class Dialect:
    """How one chat template's messages differ from ours."""

    content_in_parts: bool = False
    """Whether content must be a list of typed parts, as for a model that also takes images."""
    arguments_as_json: bool = False
    """Whether a call's arguments must be a JSON string, and not a mapping."""
    reads_reasoning: bool = False
    """Whether the template reads thoughts beside the content. transformers renames their key."""

    def translate(self, message: Message) -> Message:
        """A copy of one of our messages in the shape that the template wants."""
        message = dict(message)
        # Given empty thoughts, gpt-oss's template would write an empty channel for them.
        if not message.get("reasoning_content"):
            message.pop("reasoning_content", None)
        if self.content_in_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.arguments_as_json and "tool_calls" in message:
            message["tool_calls"] = [_with_json_arguments(call) for call in message["tool_calls"]]
        return message


def _with_json_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def find_dialect(try_render: Callable[[Sequence[Message]], str]) -> Dialect | None:
    """The dialect in which a template shows the most. None if it drops a prompt in any.

    `try_render` applies the template, and gives an empty text if that refuses.
    """

    def shows(dialect: Dialect, word: str, answer: Message) -> bool:
        text = try_render([dialect.translate(probes.USER), dialect.translate(answer)])
        return word in text

    for dialect in (Dialect(), Dialect(content_in_parts=True)):
        if probes.QUESTION in try_render([dialect.translate(probes.USER)]):
            break
    else:
        return None

    as_json = replace(dialect, arguments_as_json=True)
    shows_calls = shows(dialect, probes.LAST_VALUE, probes.CALL)
    if not shows_calls and shows(as_json, probes.LAST_VALUE, probes.CALL):
        dialect = as_json

    # Some templates keep thoughts only where they lead to a call.
    answers = (probes.THOUGHT_AND_ANSWER, probes.THOUGHT_AND_CALL)
    reads_reasoning = any(shows(dialect, probes.THOUGHT, answer) for answer in answers)
    return replace(dialect, reads_reasoning=reads_reasoning)
