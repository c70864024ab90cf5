"""A model's chat format: showing it a conversation, and reading what it samples.

`ChatFormat` joins the chat template, the layout of an answer and the form for tool calls. It holds
no state of an episode, which is the job of `Dialogue`.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rllib_lite.envs.text.messages import REASONING_KEYS, Message, are_tool_results
from rllib_lite.errors import InputError
from rllib_lite.language.chat import probes
from rllib_lite.language.chat.layout import CLOSE_TAG, OPEN_TAG, AnswerLayout, WrittenAnswer
from rllib_lite.language.chat.template import Chat, Schemas
from rllib_lite.language.tools.plain_form import PlainForm, plain_results, write_calls
from rllib_lite.language.tools.template_form import TemplateForm, form_of_template
from rllib_lite.language.tools.tool_call import Parsed, ToolCall

_UNKNOWN_TOOL = "unknown"


@dataclass(frozen=True)
class Reply:
    """One sampled answer, taken apart."""

    text: str
    """The answer without its end token. If the prompt opened the thoughts, that markup is first."""
    thoughts: str = ""
    content: str = ""
    calls: Parsed = field(default_factory=list)

    def as_message(self) -> Message:
        """The answer as an assistant's message. It has `tool_calls` only if none is malformed."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.thoughts:
            message["reasoning_content"] = self.thoughts
        if self.calls and all(self.calls):
            message["tool_calls"] = [call.as_json() for call in self.calls if call]
        return message


class ChatFormat:
    """Converts between messages and the text of one model.

    With `plain_tools`, tools are called in our plain form even if the template has its own.
    """

    def __init__(self, chat: Chat, plain_tools: bool = False) -> None:
        self.chat = chat
        self.layout = AnswerLayout(chat)
        self._plain_tools = plain_tools

    @cached_property
    def tool_form(self) -> TemplateForm | PlainForm:
        """How tools are described and their calls are read."""
        if self._plain_tools:
            return PlainForm()
        return form_of_template(self.chat, self.layout) or PlainForm()

    def taken_in(self, message: Message) -> Message:
        """A message from outside, with only the keys that we use.

        Control tokens are broken up in every message but an assistant's.
        """
        if message["role"] == "assistant":
            return _assistant_message(message)
        is_prompt = message["role"] != "tool"
        return {
            key: self.chat.as_text(str(message[key]), is_prompt=is_prompt)
            for key in ("role", "name", "tool_call_id", "content")
            if key in message
        }

    def prompt(self, messages: Sequence[Message], tools: Schemas) -> str:
        """The conversation as text, up to where the next answer begins."""
        try:
            return self.chat.render(self._for_template(messages), tools=tools)
        except InputError:
            # A model may sample what its template refuses, such as two calls in one answer.
            plain = [self._as_plain_text(message) for message in messages]
            return self.chat.render(self._for_template(plain), tools=tools)

    def text_after_calls(self, answer: Message, results: Sequence[Message]) -> str | None:
        """What the template writes from the end of `answer` on: `results`, and the next prompt.

        It begins with the token that ends the answer. None if the template hides earlier answers.
        """
        if isinstance(self.tool_form, TemplateForm):
            with contextlib.suppress(InputError):
                return self._text_after(probes.LAST_VALUE, _trial_calls(answer, results), results)
        return self._text_after(probes.ANSWER, probes.PLAIN_ANSWER, results)

    def text_after_answer(
        self, before: Sequence[Message], answer: Message, after: Sequence[Message], tools: Schemas
    ) -> str | None:
        """What the template writes from the end of `answer` on: `after`, and the next prompt.

        It begins with the token that ends the answer. None if the later messages make the template
        write the answer, or the messages `before` it, in another way than the model saw them.

        A trial answer is rendered in the place of `answer`, and the text is cut at its marker.
        """
        if are_tool_results(after):
            return self.text_after_calls(answer, after)
        marker = probes.ANSWER
        trial = probes.PLAIN_ANSWER
        if "tool_calls" in answer and isinstance(self.tool_form, TemplateForm):
            marker = probes.LAST_VALUE
            trial = _trial_calls(answer, ())
        if "reasoning_content" in answer:
            trial = trial | {"reasoning_content": probes.THOUGHT}
        try:
            prompt = self.chat.render(self._for_template(before), tools=tools)
            text = self.chat.render(self._for_template([*before, trial, *after]), tools=tools)
        except InputError:
            return None
        written, is_shown, rest = text.removeprefix(prompt).partition(marker)
        drops_thoughts = "reasoning_content" in trial and probes.THOUGHT not in written
        if not (text.startswith(prompt) and is_shown) or drops_thoughts:
            return None
        return rest.removeprefix(self.layout.write(trial).text.partition(marker)[2])

    def without_end(self, text: str) -> str:
        """`text` less the token that ends an answer, if it begins with one."""
        ends = "|".join(re.escape(self.chat.decode([token])) for token in sorted(self.chat.stops))
        return re.sub(rf"^\s*({ends})", "", text)

    def write(self, message: Message, *, after_results: bool = False) -> WrittenAnswer:
        """The text to learn for an example's answer, which may come `after_results` of tools."""
        after_results = after_results and isinstance(self.tool_form, TemplateForm)
        written = self.layout.write(self._with_calls_in_form(message), after_results=after_results)
        count = len(message.get("tool_calls", ()))
        if count > 1:
            _, written_calls = self.tool_form.read(written.text, ())
            if len(written_calls) == 1:
                raise InputError(
                    f"an answer makes {count} calls, and the model's chat template writes only "
                    "one; give each call an answer of its own"
                )
        return written

    def read(self, prompt: str, sampled: str, tools: Schemas) -> Reply:
        """Take apart what was `sampled` after `prompt`. Calls are looked for if there are tools."""
        text = self.layout.think_open + sampled if self.layout.is_thinking(prompt) else sampled
        thoughts, content = self.layout.split(text)
        if not tools:
            return Reply(text, thoughts, content)
        # Even where the template knows of no thoughts, a call that is only thought of is not made.
        before, tag, after = content.rpartition(CLOSE_TAG)
        prose, calls = self.tool_form.read(after, tools)
        calls = [call if call and call.is_text else None for call in calls]
        if calls and all(calls):
            content = (before + tag + prose).strip()
        return Reply(text, thoughts, content, calls)

    def answer_in(self, reply: Reply) -> str:
        """The reply without the template's markup, and with any thoughts between think tags."""
        if not reply.thoughts:
            return reply.content
        if CLOSE_TAG in self.layout.think_close:
            return reply.text
        return f"{OPEN_TAG}{reply.thoughts}{CLOSE_TAG}{reply.content}"

    def _text_after(self, word: str, trial: Message, results: Sequence[Message]) -> str | None:
        """What follows the `trial` answer, whose text has `word`. None if that is not shown."""
        tools = probes.SCHEMAS if "tool_calls" in trial else ()
        text = self.chat.render(self._for_template([probes.USER, trial, *results]), tools=tools)
        _, is_shown, after = text.partition(word)
        if not is_shown:
            return None
        rest_of_answer = self.layout.write(trial).text.partition(word)[2]
        return after.removeprefix(rest_of_answer)

    def _for_template(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` with their thoughts, calls and results where the template looks for them."""
        shown: list[Message] = []
        for role, group in itertools.groupby(messages, lambda message: message["role"]):
            if role == "assistant":
                for answer in group:
                    shown.append(self.layout.for_template(self._with_calls_in_form(answer)))
            elif role != "tool":
                shown += group
            elif shown and "tool_calls" in shown[-1]:
                shown += _linked_to_calls(list(group), shown[-1]["tool_calls"])
            else:
                shown.append(plain_results(list(group)))
        return shown

    def _with_calls_in_form(self, message: Message) -> Message:
        """`message` with its calls as `CALL` lines, or each with an id for the template's form."""
        if "tool_calls" not in message:
            return message
        if isinstance(self.tool_form, PlainForm):
            return _with_calls_as_text(message)
        calls = [
            {"id": probes.call_id(position)} | call
            for position, call in enumerate(message["tool_calls"])
        ]
        return message | {"tool_calls": calls}

    def _as_plain_text(self, message: Message) -> Message:
        """An answer as text without calls or markup, for a template that refuses it as it is."""
        if message["role"] != "assistant":
            return message
        content = _with_calls_as_text(message)["content"]
        return {"role": "assistant", "content": self.chat.as_text(content).strip() or "..."}


def _trial_calls(answer: Message, results: Sequence[Message]) -> Message:
    """A trial with the names and ids of the calls of `answer`, whose last value can be found."""
    real_calls = answer.get("tool_calls", ())
    names = [call["function"]["name"] for call in real_calls]
    if not names:  # A malformed call has its result too, which says so.
        names = [result.get("name") or _UNKNOWN_TOOL for result in results]
    calls: list[tuple[str, dict[str, str]]] = [(name, {}) for name in names[:-1]]
    calls.append((names[-1], probes.ARGUMENTS))
    trial = probes.calling(calls)
    for trial_call, call in zip(trial["tool_calls"], real_calls, strict=False):
        trial_call["id"] = call.get("id", trial_call["id"])
    return trial


def _assistant_message(message: Message) -> Message:
    """Only what a template reads of an assistant's message, under the names that we use."""
    cleaned: Message = {"role": "assistant", "content": message["content"]}
    for key in REASONING_KEYS:
        if message.get(key):
            cleaned.setdefault("reasoning_content", str(message[key]))
    for entry in message.get("tool_calls", ()):
        call = ToolCall.from_json(entry)
        if call is None:
            raise InputError(f"the call {entry!r:.80} lacks a tool's name or arguments")
        identity = {"id": entry["id"]} if entry.get("id") else {}
        cleaned.setdefault("tool_calls", []).append(identity | call.as_json())
    return cleaned


def _with_calls_as_text(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    parts = [message["content"], write_calls(message.get("tool_calls", ()))]
    return others | {"content": "\n".join(part for part in parts if part)}


def _linked_to_calls(results: Sequence[Message], calls: Sequence[Message]) -> list[Message]:
    """Each result with its call's id and name. A result without an id goes by its position."""
    by_id = {call["id"]: call for call in calls}
    linked = []
    for position, result in enumerate(results):
        call_at_position = calls[min(position, len(calls) - 1)]
        call = by_id.get(result.get("tool_call_id"), call_at_position)
        name = result.get("name") or call["function"]["name"]
        linked.append(result | {"name": name, "tool_call_id": call["id"]})
    return linked
