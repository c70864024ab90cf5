"""A collector's policy when a vLLM server generates the answers.

It takes the place of `LanguagePolicy` there, and passes each checkpoint's adapter on to the server.
"""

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
    """A `TextGenerator` that holds only the tokenizer and the adapter, and never loads the model.

    `spec` is the checkpoint's policy spec. The number of `collectors` goes into the command that
    error messages suggest for starting a server.
    """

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
        """Sample from the adapter weights in `state` from now on."""
        self.engine.adopt(state)


def _served_context(config: LanguageConfig, spec: PolicySpec, server: VLLMServer) -> int:
    """The most tokens in a context. Refuses a server whose own limit does not suit the run."""
    learner_limit: int = spec["max_context"]
    server_limit = server.max_context() or learner_limit
    # A model with LongRoPE encodes positions in another way if its limit is beyond this length.
    switch = spec.get("longrope_switch")
    if config.max_context and server_limit < learner_limit:
        why = "language.max_context is more"
    elif server_limit <= min(config.max_new_tokens, learner_limit - 1):
        why = "language.max_new_tokens leaves no room for a prompt in that"
    elif switch and (server_limit > switch) != (learner_limit > switch):
        why = f"so encodes positions otherwise than the learner, whose limit is {learner_limit:,}"
    else:
        return min(learner_limit, server_limit)
    raise InputError(
        f"vLLM at {server.url} takes {server_limit:,} tokens, and {why}. Change that setting, "
        f"or start it with\n{server.command}"
    )
