"""Between messages and tokens."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError

Tokens = tuple[int, ...]
Schemas = Sequence[dict[str, Any]]
"""Tools, as chat templates take them."""

_TODAY = datetime.date(2025, 1, 1)
"""For templates that print the date. A run must see the same prompts on any day."""
_EXPLAINED = re.compile("</?(think|tool_call)>")
"""Tokens that prompts tell the model to write. They begin no turn."""
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | title }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\n' }}{% endif %}"
)


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


class Chat:
    """A tokenizer and its chat template, or a plain one if it has none."""

    def __init__(
        self,
        tokenizer: Any,
        end_tokens: int | Sequence[int] | None,
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self._arguments = tokenizer, arguments or {}
        if not tokenizer.chat_template:
            opens = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = "{{ bos_token }}" * opens + _PLAIN_TEMPLATE
        self._template, self._with_tools = (
            _DATE_CALL.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
            for template in (tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[{}]))
        )
        both = self._template + self._with_tools
        for name in (name for name in self._arguments if name not in both):
            raise InputError(
                f"language.chat_template_kwargs has {name}, which the model's chat template does "
                "not use; leave it out"
            )
        added = {
            at: one.content
            for at, one in tokenizer.added_tokens_decoder.items()
            if one.special or (one.content.strip() and one.content in both)
        }
        self._special = re.compile("|".join(map(re.escape, added.values())) or "(?!)")
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Answer"}]
        after = self.encode(self.render(probe, prompting=False).rpartition("Answer")[2].strip())
        self.end: int = after[0] if after and after[0] in added else tokenizer.eos_token_id
        """The token with which the template ends an answer."""
        if self.end is None:
            raise InputError(
                "the model's tokenizer has no token that ends an answer; set eos_token"
            )
        others = [end_tokens] if isinstance(end_tokens, int) else end_tokens or ()
        self.stops = frozenset({self.end, tokenizer.eos_token_id, *others})

    def render(
        self, messages: Sequence[Message], *, prompting: bool = True, tools: Schemas = ()
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=prompting,
                chat_template=self._with_tools if tools else self._template,
                tools=list(tools) or None,
                **self._arguments,
            )
        except Exception as error:
            raise InputError(
                f"the model's chat template refuses the conversation ({error}); if it has no "
                "system role, leave language.system_prompt out"
            ) from None

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_more(self, text: str) -> Tokens:
        """Text that goes on from other text. Some tokenizers put a space before a beginning."""
        anchor, joined = self.encode("\n"), self.encode("\n" + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def without_markers(self, text: str) -> str:
        return self._special.sub("", text)

    def as_text(self, text: str, *, is_prompt: bool = True) -> str:
        """Break up what would be read as a control token, with a space of no width."""

        def broken(found: re.Match[str]) -> str:
            is_spared = is_prompt and _EXPLAINED.fullmatch(found[0])
            return found[0] if is_spared else f"{found[0][0]}\u200b{found[0][1:]}"

        return self._special.sub(broken, text)
