"""Between messages and tokens."""

import re
from collections.abc import Sequence
from typing import Any

from rllib_lite.errors import InputError

Tokens = tuple[int, ...]
Message = dict[str, str]

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | title }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\n' }}{% endif %}"
)


class Chat:
    """A tokenizer and its chat template, or a plain one if it has none."""

    def __init__(self, tokenizer: Any, end_tokens: int | Sequence[int] | None) -> None:
        self.tokenizer = tokenizer
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
        added = {
            at: one.content for at, one in tokenizer.added_tokens_decoder.items() if one.special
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

    def render(self, messages: Sequence[Message], *, prompting: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:
            raise InputError(
                f"the model's chat template refuses the conversation ({error}); if it has no "
                "system role, leave language.system_prompt out"
            ) from None

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def as_text(self, text: str) -> str:
        """Break up what would be read as a control token, with a space of no width."""
        return self._special.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)
