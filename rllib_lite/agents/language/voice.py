"""All that a conversation needs of a model, but for its weights."""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property

from rllib_lite.agents.language.chat import Chat
from rllib_lite.agents.language.tools.box import Toolbox
from rllib_lite.agents.language.tools.forms import ToolForm, call_in, form_of
from rllib_lite.config.language import LanguageConfig
from rllib_lite.envs.text.calls import Calls
from rllib_lite.envs.text.messages import Message
from rllib_lite.errors import InputError


class Voice:
    def __init__(self, config: LanguageConfig, chat: Chat, max_context: int) -> None:
        self.config, self.chat, self.max_context = config, chat, max_context
        self.calls = Calls(config.calls)

    @cached_property
    def toolbox(self) -> Toolbox:
        """Imports the user's tools, which exporting does without."""
        return Toolbox(self.config.tools, self.config.max_result_chars)

    @cached_property
    def form(self) -> ToolForm:
        return form_of(self.chat)

    def taken_in(self, message: Message) -> Message:
        """A message from outside: an assistant's calls become text, and others' text stays text."""
        if message["role"] != "assistant":
            texts = {key: message[key] for key in ("role", "name", "content") if key in message}
            is_prompt = message["role"] != "tool"
            return {
                k: self.chat.as_text(str(text), is_prompt=is_prompt) for k, text in texts.items()
            }
        calls = [call_in(own) for own in message.get("tool_calls", ())]
        if not all(calls):
            raise InputError(f"{message['tool_calls']!r:.80} lacks a tool's name or arguments")
        written = self.form.write([*filter(None, calls)]) if calls else ""
        if message["content"]:  # Some templates begin any answer with empty thoughts.
            written = re.sub(r"^<think>\s*</think>\s*", "", written)
        return {
            "role": "assistant",
            "content": "\n".join(filter(None, (message["content"], written))),
        }

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        return [
            message
            for are_results, own in itertools.groupby(messages, lambda m: m["role"] == "tool")
            for message in (self.form.results([*own]) if are_results else own)
        ]
