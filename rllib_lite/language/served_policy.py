"""A collector's policy when vLLM generates the answers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.vllm import VLLMEngine
from rllib_lite.language.engines.vllm_server import VLLMServer
from rllib_lite.language.engines.vllm_settings import serve_command
from rllib_lite.language.model import loading
from rllib_lite.storage.state_files import PolicySpec


class ServedPolicy(nn.Module):
    """A collector's, with vLLM. It holds the adapter alone, and never loads the model."""

    device = torch.device("cpu")

    def __init__(self, config: LanguageConfig, spec: PolicySpec, collectors: int) -> None:
        super().__init__()
        lora = spec["lora"]
        command = serve_command(config, lora["r"], spec["max_context"], collectors)
        server = VLLMServer(config, command)
        tokenizer = loading.load_tokenizer(config.model)
        chat = Chat(tokenizer, spec["ends"], config.chat_template_kwargs)
        self.chat_setup = ChatSetup(config, chat, _served_context(config, spec, server))
        self.engine = VLLMEngine(config, chat, server, lora)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:  # type: ignore[override]
        self.engine.adopt(state)


def _served_context(config: LanguageConfig, spec: PolicySpec, server: VLLMServer) -> int:
    """The most tokens in a context. Refuses a server whose own limit does not suit the run."""
    ours: int = spec["max_context"]
    theirs = server.max_context() or ours
    switch = spec.get("longrope_switch")
    if config.max_context and theirs < ours:
        why = "language.max_context is more"
    elif theirs <= min(config.max_new_tokens, ours - 1):
        why = "language.max_new_tokens leaves no room for a prompt in that"
    elif switch and (theirs > switch) != (ours > switch):
        why = f"so encodes positions otherwise than the learner, whose limit is {ours:,}"
    else:
        return min(ours, theirs)
    raise InputError(
        f"vLLM at {server.url} takes {theirs:,} tokens, and {why}. Change that setting, or start "
        f"it with\n{server.command}"
    )
