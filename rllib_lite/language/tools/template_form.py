"""Tools in the form that a model's own chat template has for them.

Calls are read by the response parser of transformers, which takes a "response template". Few
tokenizers ship one, so others are derived from how the chat template writes a trial call. The
first that reads the trial back is taken.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rllib_lite.base.python_text import parse_literal
from rllib_lite.errors import InputError
from rllib_lite.language.chat import probes
from rllib_lite.language.chat.layout import AnswerLayout
from rllib_lite.language.chat.template import Chat, Schemas
from rllib_lite.language.tools.tool_call import (
    UNREADABLE,
    Parsed,
    ToolCall,
    parameters_of,
    python_calls,
)

Field = dict[str, Any]
"""The part of a response template that finds calls."""

_NAME = r"\s*(?P<name>[\w.-]+)"
_AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
"""Tells the parser to build an entry of `tool_calls` from the name and the content it found."""
_FIRST_MARKUP = re.compile(r"\s*(<[^<>]*>|\[[A-Z_]+\]|[^\s<{\[]+)")
"""The first piece of markup in a text: a `<tag>`, a `[TAG]`, or else a run of other characters."""


@dataclass(frozen=True)
class TemplateForm:
    """Reads calls as the chat template writes them. `form_of_template` makes one."""

    chat: Chat
    response_template: dict[str, Any]
    beginnings: tuple[str, ...]
    """The markup with which the calls of an answer begin, and that with which each one does."""
    describes_tools: bool
    """Whether the template tells the model of its tools. Those of DeepSeek V3 do not."""

    def introduce(self, tools: Schemas) -> tuple[str, Schemas]:
        """Text to open the conversation with, and the tools to hand to the template."""
        if self.describes_tools:
            return "", tools
        lines = [json.dumps(tool, ensure_ascii=False) for tool in tools]
        return "\n".join(["You can call these tools:", *lines]), tools

    def read(self, text: str, tools: Schemas) -> tuple[str, Parsed]:
        """What an answer says before its calls, and those calls."""
        try:
            message = self.chat.tokenizer.parse_response(
                text, self.response_template, prefix="", tools=list(tools)
            )
        except (ValueError, KeyError, RecursionError):
            return text, self._read_each(text, tools)
        calls = _calls_in(message.get("tool_calls", []))
        for call in calls:
            if call:
                _read_python_literals(call, tools)
        if not calls:
            has_begun_a_call = bool(self.beginnings) and self.beginnings[-1] in text
            return text, [None] if has_begun_a_call else []
        starts = [text.index(markup) for markup in self.beginnings if markup in text]
        prose = text[: min(starts, default=0)].strip()
        if self.chat.begins_with_a_control_token(prose):
            prose = ""
        return prose, calls

    def _read_each(self, text: str, tools: Schemas) -> Parsed:
        """The calls of an answer with a malformed one, over which the parser gives up on all."""
        marker = self.beginnings[-1] if self.beginnings else ""
        if not marker or text.count(marker) < 2:
            return [None]
        calls: Parsed = []
        for piece in text.split(marker)[1:]:
            _, calls_of_piece = self.read(marker + piece, tools)
            calls += calls_of_piece
        return calls


def _calls_in(parsed: object) -> Parsed:
    """The calls in what the parser gave: an entry, Python's notation, or nested lists of those."""
    if isinstance(parsed, list):
        return [call for item in parsed for call in _calls_in(item)]
    if isinstance(parsed, str):
        return python_calls(parsed)
    return [ToolCall.from_json(parsed)]


def _read_python_literals(call: ToolCall, tools: Schemas) -> None:
    """Between tags, some templates print a list or a mapping as Python does, and not as JSON."""
    for name, schema in parameters_of(call.name, tools).items():
        value = call.arguments.get(name)
        types = {str(option.get("type")) for option in schema.get("anyOf", [schema])} - {"null"}
        if isinstance(value, str) and types and types <= {"array", "object"}:
            with contextlib.suppress(*UNREADABLE):
                call.arguments[name] = json.loads(json.dumps(parse_literal(value)))


def form_of_template(chat: Chat, layout: AnswerLayout) -> TemplateForm | None:
    """The template's form, or None if it drops or refuses calls or their results."""
    conversation = [probes.USER, probes.CALL, probes.TOOL_RESULT]
    try:
        shown = chat.render(conversation, tools=probes.SCHEMAS)
        _, trial = layout.split(layout.write(probes.CALL).text)
    except InputError:
        return None
    trial = trial.strip()
    if not (probes.RESULT in shown and probes.TOOL in trial and probes.LAST_VALUE in trial):
        return None

    marker = _marker(trial)
    first_markup = _FIRST_MARKUP.match(trial.partition(probes.TOOL)[0])
    beginnings = (first_markup[1], marker) if first_markup and marker else ()
    for response_template in _response_templates(chat, trial, marker):
        form = TemplateForm(chat, response_template, beginnings, probes.DESCRIPTION in shown)
        _, calls = form.read(trial, ())
        if calls == [ToolCall(probes.TOOL, probes.ARGUMENTS)]:
            return form
    raise InputError(
        f"the chat template of {chat.tokenizer.name_or_path} writes a call as {trial!r:.200}, "
        "which cannot be read back. With language.tool_form=plain, the model is told another form"
    )


def _marker(trial: str) -> str:
    """The markup that stands last before a call, such as `<tool_call>` or `<function=`."""
    before = trial.rpartition(probes.TOOL)[0].partition("{")[0]
    return _last_markup(before.rstrip().removesuffix("["))


def _last_markup(text: str) -> str:
    """`text` from its last `<` or `[` on."""
    start = max(text.rfind("<"), text.rfind("["), 0)
    return text[start:].strip()


def _response_templates(chat: Chat, trial: str, marker: str) -> Iterator[dict[str, Any]]:
    """The candidates for reading `trial`, which is the trial call as the chat template writes it.

    Each function below derives a field for one style of call from the trial and a pattern for its
    marker, or gives None if the trial has another style.
    """
    shipped = getattr(chat.tokenizer, "response_template", None)
    if shipped:
        yield shipped
    for derive in (_json_with_the_name, _name_then_json, _name_then_tags, _python_notation):
        field = derive(trial, re.escape(marker))
        if field:
            # The parser is given no prompt, in which it would look for the anchor.
            yield {"start_anchor": "\0", "fields": {"tool_calls": field | {"repeats": True}}}


def _json_with_the_name(trial: str, marker: str) -> Field | None:
    """For calls like `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, or lists."""
    if "{" not in trial.rpartition(probes.TOOL)[0]:
        return None
    # Without a marker, an answer that is other JSON is no call.
    bare = r'^\s*(?:<[^<>]*>)?\s*(?=[\[{])(?=.*"name")(?=.*"(?:parameters|arguments)")'
    return {
        "open_pattern": marker or bare,
        "close_pattern": _end_of_brackets(trial, marker),
        "content": "json",
    }


def _name_then_json(trial: str, marker: str) -> Field | None:
    """For calls like `[TOOL_CALLS]f[ARGS]{"a": 1}`. Quotes may be missing or of another kind."""
    value = re.search(r'\{\s*"?key_one"?:\s*(.*?)value_one', trial)
    if not (marker and value):
        return None
    quote = value[1]
    other_quotes = [] if quote in ('"', "") else [[quote, quote]]
    return {
        "open_pattern": marker + _NAME + r"[^{]*(?=\{)",
        "close_pattern": _end_of_brackets(trial, marker),
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": other_quotes},
        "transform": _AS_CALL,
    }


def _name_then_tags(trial: str, marker: str) -> Field | None:
    """For calls like `<function=f><parameter=a>1</parameter></function>`."""
    after_name = trial.rpartition(probes.TOOL)[2]
    parts = re.split("key_one|value_one|key_two", after_name)
    if not marker or len(parts) != 4:
        return None
    before_key, before_value, after_value, _ = parts
    value_end = _FIRST_MARKUP.match(after_value)
    if not (value_end and ">" in before_value):
        return None
    # What the tags before a value hold may depend on its type, so only their number counts.
    tags = "[^>]*>" * before_value.count(">")
    key_start = re.escape(_last_markup(before_key))
    pattern = rf"{key_start}(?P<key>[\w.-]+){tags}\n?(?P<value>.*?)\n?{re.escape(value_end[1])}"
    return {
        "open_pattern": marker + _NAME,
        "close_pattern": f"(?={marker})",
        "content": "xml-inline",
        "content_args": {"tag_pattern": pattern},
        "transform": _AS_CALL,
    }


def _python_notation(trial: str, marker: str) -> Field | None:
    """For calls like `<calls>[f(a=1), g(b=2)]</calls>`. The text is left to `python_calls`."""
    if not (marker and f"{probes.TOOL}(" in trial):
        return None
    return {"open_pattern": marker, "close_pattern": _end_of_brackets(trial, marker)}


def _end_of_brackets(trial: str, marker: str) -> str:
    """A pattern for what follows a call's last bracket: closing markup, or the next call."""
    after_value = trial.rpartition(probes.LAST_VALUE)[2]
    brackets = re.search(r"[)}][\s)}\]]*", after_value)
    closing = _FIRST_MARKUP.match(after_value[brackets.end() :]) if brackets else None
    ends = [f"(?={marker})"] if marker else [r"\Z"]
    if closing:
        ends.append(re.escape(closing[1]))
    return rf"(?<=[)}}\]])\s*(?:{'|'.join(ends)})"
