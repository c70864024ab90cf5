"""The `Delivery` of a LoRA adapter, which vLLM loads beside its own copy of the base model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import InputError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.engines.vllm.adapter_proof import proven_root
from rllib_lite.language.engines.vllm.adapter_slot import AdapterSlot
from rllib_lite.language.engines.vllm.server import OUR_WEIGHTS, Completion, VLLMServer
from rllib_lite.language.model.adapters import Lora, Weights, write_adapter


class AdapterDelivery:
    """Loads an adapter with the settings `lora` into each of `servers`, for one collection."""

    def __init__(
        self, config: LanguageConfig, servers: Sequence[VLLMServer], chat: Chat, lora: Lora
    ) -> None:
        self._slots = [AdapterSlot(config, server) for server in servers]
        self._chat = chat
        self._lora = lora
        self._weights: Weights = {}
        self._roots: list[str] = []
        """The module under which each server knows the model's layers, once that is proven."""

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Serve this adapter from now on. The first call proves that the servers apply one."""
        self.withdraw()
        self._weights = dict(weights)
        if not self._roots:
            self._roots = [
                proven_root(slot, self._chat, self._lora, self._weights) for slot in self._slots
            ]

    def deliver(self) -> None:
        """Load the adapter into each server that lacks it."""
        for slot, root in zip(self._slots, self._roots, strict=True):
            if not slot.has_adapter:
                _check_base_weights(slot.server)
                slot.load(partial(write_adapter, self._lora, self._weights, root=root))

    def complete(self, server: int, **request: Any) -> Completion:
        """One completion by the server with this index."""
        return self._slots[server].complete(**request)

    def has_stayed_loaded(self) -> bool:
        """Always, since each request names the adapter."""
        return True

    def withdraw(self) -> None:
        """Unload the adapter everywhere."""
        for slot in self._slots:
            slot.unload()


def _check_base_weights(server: VLLMServer) -> None:
    """Refuse a server whose model is no longer the base model."""
    version = server.weights_version()
    if version and version.startswith(OUR_WEIGHTS):
        raise InputError(
            f"vLLM at {server.url} has the weights of a run that trains all of them, and an "
            "adapter needs the base model's. Restart it, or give another language.vllm.url"
        )
