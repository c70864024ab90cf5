"""A collector's policy when vLLM servers generate the answers.

It takes the place of `LanguagePolicy` there, and passes each checkpoint's weights on to them.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.config.sections.rollout import RolloutConfig
from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.conversation.setup import ChatSetup
from rllib_lite.language.engines.vllm.adapters import AdapterDelivery
from rllib_lite.language.engines.vllm.delivery import Delivery
from rllib_lite.language.engines.vllm.engine import VLLMEngine
from rllib_lite.language.engines.vllm.server import VLLMServer
from rllib_lite.language.engines.vllm.settings import serve_command, urls_of_collector
from rllib_lite.language.engines.vllm.whole_weights import WholeWeightsDelivery
from rllib_lite.language.model import loading
from rllib_lite.storage.state_files import PolicySpec


class ServedPolicy(nn.Module):
    """A `TextGenerator` that never holds the model in memory.

    Args:
        config: The section `language`, as the checkpoint is to be played.
        spec: The checkpoint's policy spec.
        rollout: Says how many collectors share the servers, and whether those have their own GPUs.
        rank: This collector's number.
    """

    device = torch.device("cpu")

    def __init__(
        self, config: LanguageConfig, spec: PolicySpec, rollout: RolloutConfig, rank: int
    ) -> None:
        super().__init__()
        lora = spec["lora"]
        command = serve_command(config, spec, rollout)
        urls = urls_of_collector(config, rank, rollout.collectors)
        servers = [VLLMServer(config, url, command) for url in urls]
        tokenizer = loading.load_tokenizer(config.model)
        chat = Chat(tokenizer, spec["ends"], config.chat_template_kwargs)
        max_context = min(_served_context(config, spec, server) for server in servers)
        self.chat_setup = ChatSetup(config, chat, max_context)
        self._delivery: Delivery
        if lora:
            self._delivery = AdapterDelivery(config, servers, chat, lora)
        else:
            self._delivery = WholeWeightsDelivery(config, servers, spec)
        self.engine = VLLMEngine(config, chat, self._delivery, len(servers))

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:  # type: ignore[override]
        """Sample from the weights in `state` from now on."""
        self._delivery.adopt(state)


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
