"""A tokenizer with its chat template: rendering messages, and the tokens that end an answer.

What a template does is found out by rendering the trial messages of `probes.py`, so that no family
of models needs code of its own.
"""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError
from rllib_lite.language.chat import probes
from rllib_lite.language.chat.dialect import Dialect, find_dialect

Tokens = tuple[int, ...]
Schemas = Sequence[dict[str, Any]]
"""Tools, as chat templates take them."""

_TODAY = datetime.date(2025, 1, 1)
"""For templates that print the date. A run must see the same prompts on any day."""
_EXPLAINED = re.compile("</?(think|tool_call)>")
"""Tokens that prompts tell the model to write. They begin no turn."""
_MATCHES_NOTHING = "(?!)"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | title }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\n' }}{% endif %}"
)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix of two sequences."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


class Chat:
    """A tokenizer and its chat template, or a plain template if it has none.

    `end_tokens` are those that the model's generation config names. `arguments` go to the template.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: int | Sequence[int] | None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._arguments = arguments or {}
        if not tokenizer.chat_template:
            begins_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            beginning = "{{ bos_token }}" if begins_with_bos else ""
            tokenizer.chat_template = beginning + _PLAIN_TEMPLATE
        self._template = _with_fixed_date(tokenizer.get_chat_template())
        self._template_for_tools = _with_fixed_date(tokenizer.get_chat_template(tools=[{}]))
        self.source = self._template + self._template_for_tools
        """The text of the templates, for finding out what they mention."""
        self._check_arguments()

        self._control_tokens = {
            token: added.content
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or (added.content.strip() and added.content in self.source)
        }
        """The text of each token that is markup, by id: special ones, and the template's own."""
        alternatives = "|".join(re.escape(text) for text in self._control_tokens.values())
        self._control_pattern = re.compile(alternatives or _MATCHES_NOTHING)
        self.dialect = self._detect_dialect()

        self.closing = self._text_after(probes.ANSWER, probes.PLAIN_ANSWER)
        """What the template writes after the last answer."""
        self.end = self._end_of_an_answer()
        """The token with which the template ends an answer."""
        declared = [end_tokens] if isinstance(end_tokens, int) else list(end_tokens or ())
        ends = {self.end, tokenizer.eos_token_id, *declared} - {None}
        self.end_of_calls = self._end_of_calls(ends)
        """The token with which the template ends an answer that calls tools."""
        self.stops = frozenset({*ends, self.end_of_calls})
        """The tokens at which sampling ends."""

    def render(
        self, messages: Sequence[Message], *, prompting: bool = True, tools: Schemas = ()
    ) -> str:
        """The conversation as text. With `prompting`, it ends where the next answer begins."""
        translated = [self.dialect.translate(message) for message in messages]
        return self._apply(translated, prompting, tools)

    def encode(self, text: str) -> Tokens:
        """The tokens of `text`, with no special tokens added around it."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_more(self, text: str) -> Tokens:
        """The tokens of `text` where it continues other text.

        `encode` will not do for that, since some tokenizers put a space before the beginning of a
        text.
        """
        anchor = self.encode("\n")
        joined = self.encode("\n" + text)
        if joined[: len(anchor)] == anchor:
            return joined[len(anchor) :]
        return self.encode(text)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of `tokens`, with spaces exactly as they are."""
        return self.tokenizer.decode(
            list(tokens),
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def begins_with_a_control_token(self, text: str) -> bool:
        """Whether `text` starts with a token of the template's markup."""
        return bool(self._control_pattern.match(text))

    def as_text(self, text: str, *, is_prompt: bool = True) -> str:
        """Break up whatever would be read as a control token, with a space of no width.

        Text from outside then cannot pose as the template's markup. With `is_prompt`, the think and
        tool call tags stay whole, since a prompt may tell the model to write them.
        """

        def broken(match: re.Match[str]) -> str:
            token = match[0]
            if is_prompt and _EXPLAINED.fullmatch(token):
                return token
            return f"{token[0]}\u200b{token[1:]}"

        return self._control_pattern.sub(broken, text)

    def _apply(self, messages: Sequence[Message], prompting: bool, tools: Schemas) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=prompting,
                chat_template=self._template_for_tools if tools else self._template,
                tools=list(tools) or None,
                **self._arguments,
            )
        except Exception as error:
            message = (
                f"the chat template of {self.tokenizer.name_or_path} refuses the conversation "
                f"({error})"
            )
            if messages[0]["role"] == "system":
                message += "; if it has no system role, leave the system prompt out"
            raise InputError(message) from None

    def _try_apply(self, messages: Sequence[Message]) -> str:
        """Render a trial, with the trial's tool if it calls one. Empty if that is refused."""
        has_calls = any("tool_calls" in message for message in messages)
        try:
            return self._apply(messages, False, probes.SCHEMAS if has_calls else ())
        except InputError:
            return ""

    def _check_arguments(self) -> None:
        for name in self._arguments:
            if name not in self.source:
                raise InputError(
                    f"language.chat_template_kwargs has {name}, which the model's chat template "
                    "does not use; leave it out"
                )

    def _detect_dialect(self) -> Dialect:
        dialect = find_dialect(self._try_apply)
        if dialect is None:
            self._apply([probes.USER], False, ())  # Says why, if it refuses.
            raise InputError(
                f"the chat template of {self.tokenizer.name_or_path} drops the text of a prompt. "
                "Save the model in a folder with another chat_template.jinja, and give that"
            )
        return dialect

    def _text_after(self, word: str, *messages: Message) -> str:
        """What follows `word` in a trial of a question and then `messages`."""
        translated = [self.dialect.translate(message) for message in (probes.USER, *messages)]
        return self._try_apply(translated).partition(word)[2]

    def _control_tokens_in(self, text: str) -> list[int]:
        return [token for token in self.encode(text) if token in self._control_tokens]

    def _end_of_an_answer(self) -> int:
        closing = self.closing
        if not closing.strip():  # As with GLM, the next turn's first token ends the answer.
            closing = self._text_after(probes.ANSWER, probes.PLAIN_ANSWER, probes.USER)
            closing = closing.partition(probes.QUESTION)[0]
        # A token that also ends the thoughts would stop the model before it has answered.
        after_thought = self._text_after(probes.THOUGHT, probes.THOUGHT_AND_ANSWER)
        in_between = self._control_tokens_in(after_thought.partition(probes.ANSWER)[0])
        ends = [token for token in self._control_tokens_in(closing) if token not in in_between]
        if ends:
            return ends[0]
        if self.tokenizer.eos_token_id is None:
            raise InputError(
                "the model's tokenizer has no token that ends an answer; set eos_token"
            )
        return self.tokenizer.eos_token_id

    def _end_of_calls(self, ends: set[int]) -> int:
        """The token that ends an answer with tool calls. `ends` end other answers."""
        closing = self._text_after(probes.LAST_VALUE, probes.CALL).rstrip()
        tokens = self.encode(closing)
        for token in tokens:
            if token in ends:
                return token
        if self.closing.strip():  # Calls end with a token of their own, as gpt-oss does.
            candidates = tokens[-1:]
        else:
            with_result = self._text_after(probes.LAST_VALUE, probes.CALL, probes.TOOL_RESULT)
            candidates = self.encode(with_result.removeprefix(closing).lstrip())[:1]
        if candidates and candidates[0] in self._control_tokens:
            return candidates[0]
        return self.end


def _with_fixed_date(template: str) -> str:
    return _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
