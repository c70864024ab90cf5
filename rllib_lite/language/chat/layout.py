"""How a chat template lays out one answer: where its thoughts go, and where its content begins.

`AnswerLayout.split` takes a sampled answer apart, and `AnswerLayout.write` gives the text that the
model should have sampled for an example's answer.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError
from rllib_lite.language.chat import probes
from rllib_lite.language.chat.template import Chat, common_length

OPEN_TAG = "<think>"
CLOSE_TAG = "</think>"
_THINK_TAG = re.compile(f"{OPEN_TAG}|{CLOSE_TAG}")


@dataclass(frozen=True)
class WrittenAnswer:
    """An answer as the model should sample it."""

    text: str
    end: int
    """The token that follows the text."""
    replaces: str = ""
    """The end of the prompt that the text replaces: empty thoughts, if the text has real ones."""


class _AnswerSlot:
    """Where an answer stands: after a question, or after a tool's result.

    The prompt for it ends in a header, and then perhaps a prefill. That is a part of the answer
    that the template writes for the model, such as `<think>`.
    """

    def __init__(self, chat: Chat, before: Sequence[Message]) -> None:
        self._chat = chat
        self._before = before
        self._has_tools = len(before) > 1
        prompt = self._tail([], prompting=True)
        tag = _THINK_TAG.search(prompt)
        if tag:
            header_length = tag.start()
        else:
            header_length = common_length(prompt, self._tail([probes.PLAIN_ANSWER]))
        self._header = prompt[:header_length]
        self.prefill = prompt[header_length:]

    def turn(self, message: Message) -> str:
        """What the template writes for `message` after the header."""
        text = self._tail([message])
        return text[common_length(text, self._header) :]

    def _tail(self, messages: Sequence[Message], prompting: bool = False) -> str:
        """The rendered conversation from the end of the last earlier message's content on."""
        has_tools = self._has_tools or any("tool_calls" in message for message in messages)
        tools = probes.SCHEMAS if has_tools else ()
        text = self._chat.render([*self._before, *messages], prompting=prompting, tools=tools)
        return text.partition(self._before[-1]["content"])[2]


class AnswerLayout:
    """The markup that a chat template puts around an answer's thoughts and content.

    It is learned from trial answers, so that no family of models needs code of its own.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._after_question = _AnswerSlot(chat, [probes.USER])
        plain = self._after_question.turn(probes.PLAIN_ANSWER)
        before, is_shown, _ = plain.partition(probes.ANSWER)
        before = before.rpartition(CLOSE_TAG)[2]
        self.content_open = before if is_shown and before.strip() else ""
        """Markup that begins the content, such as the channel header of gpt-oss."""
        self._space_before_content = before if before.isspace() else ""
        self._content_close = self._without_end(chat.closing, chat.end).strip()
        self.think_open, self.think_close = self._markup_of_thoughts()
        """What stands before and after the thoughts. Empty if the template knows of none."""
        prefill = self._after_question.prefill
        self.is_turned_off = bool(prefill) and not self.is_thinking(prefill)
        """Whether the prompt writes empty thoughts, so that the model answers at once."""

    @property
    def keeps_thoughts(self) -> bool:
        """Whether an example's thoughts are learned. They are not if the model never thinks."""
        return probes.THOUGHT in self.write(probes.THOUGHT_AND_ANSWER).text

    def is_thinking(self, prompt: str) -> bool:
        """Whether `prompt` has opened the thoughts, and leaves the model to close them."""
        return bool(self.think_open) and prompt.rstrip().endswith(self.think_open.strip())

    def split(self, text: str) -> tuple[str, str]:
        """The thoughts of an answer's text, and the rest without its markup."""
        thoughts = ""
        opening = self.think_open.strip()
        closing = self.think_close.strip()
        if opening and (closing in text or text.lstrip().startswith(opening)):
            thoughts, _, text = text.partition(closing)
            thoughts = thoughts.lstrip().removeprefix(opening).strip()
            text = text.lstrip()
        text = text.removeprefix(self._space_before_content)
        if self.content_open and text.lstrip().startswith(self.content_open.lstrip()):
            text = text.lstrip().removeprefix(self.content_open.lstrip())
        if self._content_close and text.rstrip().endswith(self._content_close):
            text = text.rstrip().removesuffix(self._content_close)
        return thoughts, text

    def for_template(self, message: Message) -> Message:
        """An assistant's message, with its thoughts where the template looks for them."""
        if not self.think_open:
            return message
        content = message["content"]
        thoughts = message.get("reasoning_content", "")
        template_reads_thoughts = self._chat.dialect.reads_reasoning
        if not thoughts and CLOSE_TAG in content:
            if not template_reads_thoughts and content.lstrip().startswith(OPEN_TAG):
                return message
            thoughts, content = _split_at_tags(content)
        if thoughts and not template_reads_thoughts and not self.is_turned_off:
            content = self.think_open + thoughts + self.think_close + content
        return message | {"content": content, "reasoning_content": thoughts}

    def write(self, message: Message, *, after_results: bool = False) -> WrittenAnswer:
        """The text with which a model would give `message` when it is prompted for an answer.

        That is what the template writes for it, but in three cases:

        - It drops the thoughts of a finished answer, as DeepSeek R1's does. They are put back.
        - Its prompt opens `<think>`, and the message has no thoughts. They are closed at once.
        - Its prompt has empty thoughts, and the message has real ones, which take their place.
        """
        slot = self._after_results if after_results else self._after_question
        end = self._chat.end_of_calls if "tool_calls" in message else self._chat.end
        turn = self._without_end(slot.turn(self.for_template(message)), end)

        thoughts = message.get("reasoning_content", "")
        content = message["content"]
        if not thoughts and CLOSE_TAG in content:
            thoughts, content = _split_at_tags(content)
        thoughts = thoughts.strip() if self.think_open else ""
        is_shown = bool(thoughts) and thoughts in turn and self.think_close.strip() in turn
        if not is_shown:
            if thoughts:
                message = message | {"content": content, "reasoning_content": ""}
            turn = self._without_end(slot.turn(message), end)
            turn = self._with_thoughts_mended(turn, thoughts, slot.prefill)

        if turn.startswith(slot.prefill):
            return WrittenAnswer(turn.removeprefix(slot.prefill), end)
        return WrittenAnswer(turn, end, replaces=slot.prefill)

    def _with_thoughts_mended(self, turn: str, thoughts: str, prefill: str) -> str:
        """`turn`, which shows no thoughts, with `thoughts` put back or else with its `prefill`."""
        rest = self._without_empty_thoughts(turn)
        if thoughts and not self.is_turned_off:
            return self.think_open + thoughts + self.think_close + rest
        if turn.startswith(prefill):
            return turn
        closing = self.think_close.lstrip() if self.is_thinking(prefill) else ""
        return prefill + closing + rest

    @cached_property
    def _after_results(self) -> _AnswerSlot:
        return _AnswerSlot(self._chat, [probes.USER, probes.CALL, probes.TOOL_RESULT])

    def _markup_of_thoughts(self) -> tuple[str, str]:
        """The text before and after the thoughts: from a trial, or else the usual think tags."""
        slot = self._after_question
        for plain in (probes.PLAIN_ANSWER, probes.CALL):
            with contextlib.suppress(InputError):
                turn = slot.turn(plain | {"reasoning_content": probes.THOUGHT})
                opening, is_shown, after = turn.partition(probes.THOUGHT)
                rest = slot.turn(plain).rpartition(CLOSE_TAG)[2].lstrip("\n")
                closing = after.removesuffix(rest)
                if is_shown and opening.strip() and closing.strip():
                    return opening, closing
        if slot.prefill.strip() == OPEN_TAG:
            return slot.prefill, f"\n{CLOSE_TAG}\n\n"
        if CLOSE_TAG in self._chat.source:
            return f"{OPEN_TAG}\n", f"\n{CLOSE_TAG}\n\n"
        return "", ""

    def _without_empty_thoughts(self, turn: str) -> str:
        return re.sub(rf"^\s*(({OPEN_TAG})?\s*{CLOSE_TAG}\s*)?", "", turn)

    def _without_end(self, turn: str, end: int) -> str:
        """`turn` up to its token `end`, or up to the template's closing text if it has none."""
        before, has_end, _ = turn.rpartition(self._chat.decode([end]))
        return before if has_end else turn.removesuffix(self._chat.closing)


def _split_at_tags(content: str) -> tuple[str, str]:
    """The thoughts and the rest of a text that has `</think>`, with or without `<think>`."""
    thoughts, _, rest = content.partition(CLOSE_TAG)
    return thoughts.lstrip().removeprefix(OPEN_TAG).strip("\n"), rest.lstrip("\n")
