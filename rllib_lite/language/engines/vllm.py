"""The `Engine` that samples on a vLLM server.

Prompts and answers travel as token ids, so the server's chat template plays no part. The adapter
reaches the server through a folder, as `vllm_server.py` arranges.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.engines.adapter_proof import proven_root
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.language.engines.vllm_server import VLLMServer
from rllib_lite.language.engines.vllm_settings import MOST_STOP_STRINGS
from rllib_lite.language.model.adapters import Lora, Weights, write_adapter

_MOST_REQUESTS = 256
"""How many requests a collector has under way at a time, each in a thread."""


class VLLMEngine:
    """Samples from the server's base model with the latest adapter, whose settings are `lora`."""

    def __init__(self, config: LanguageConfig, chat: Chat, server: VLLMServer, lora: Lora) -> None:
        self._config = config
        self._chat = chat
        self._server = server
        self._lora = lora
        self._weights: Weights = {}
        self._root = ""
        """The module under which the server knows the model's layers. Empty until it is proven."""

    def adopt(self, weights: Weights) -> None:
        """Sample from these adapter weights from now on.

        The first call also checks that the server really applies such an adapter.
        """
        self.forget()
        if not self._root:
            self._root = proven_root(self._server, self._chat, self._lora, weights)
        self._weights = weights

    def forget(self) -> None:
        """Leave nothing on the server, since any round may be the last."""
        self._server.unload()

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer all `requests` side by side, after loading the adapter if the server lacks it."""
        if not self._server.has_adapter:
            self._server.load(partial(write_adapter, self._lora, self._weights, root=self._root))
        pool = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            return list(pool.map(self._answer, requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _answer(self, request: Request) -> Answer:
        """A restricted answer takes a call for each token, and a free one a single call."""
        draft = Draft(request, self._chat)
        while not draft.done:
            tokens_left = request.max_tokens - len(draft.answer.tokens)
            tokens, log_probs = self._server.complete(
                prompt=draft.context,
                max_tokens=1 if draft.allowed else tokens_left,
                allowed_token_ids=draft.allowed,
                seed=int(draft.rng.integers(2**63)) if draft.rng else None,
                temperature=self._config.temperature if draft.rng else 0,
                top_p=self._config.top_p,
                # The draft looks for all of them, and drops what the server sampled after one.
                stop=list(request.stop_texts[:MOST_STOP_STRINGS]),
                stop_token_ids=sorted(self._chat.stops),
            )
            for token, log_prob in zip(tokens, log_probs, strict=True):
                if not draft.done:
                    # The server gives no entropy, but -log p is an unbiased estimate of it.
                    draft.take(token, log_prob, entropy=-log_prob)
        return draft.answer
