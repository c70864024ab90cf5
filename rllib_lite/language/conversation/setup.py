"""What every conversation with one model shares, which is everything but the weights.

A policy makes one `ChatSetup`, and each episode's `Dialogue` uses it.
"""

from functools import cached_property

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.envs.text.calls import Calls
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.format import ChatFormat
from rllib_lite.language.tools.box import Toolbox


class ChatSetup:
    """A model's settings, template and tools. `max_context` is the most tokens in a context."""

    def __init__(self, config: LanguageConfig, chat: Chat, max_context: int) -> None:
        self.config = config
        self.chat = chat
        self.format = ChatFormat(chat, plain_tools=config.tool_form == "plain")
        self.max_context = max_context
        self.calls = Calls(config.calls)

    @cached_property
    def toolbox(self) -> Toolbox:
        """The user's tools. They are imported on first use, so that exporting does without them."""
        return Toolbox(self.config.tools, self.config.max_result_chars)
