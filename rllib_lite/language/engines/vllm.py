"""The `Engine` that samples on a vLLM server, by token ids."""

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


class VLLMEngine:
    def __init__(self, config: LanguageConfig, chat: Chat, server: VLLMServer, lora: Lora) -> None:
        self._config = config
        self._chat = chat
        self._server = server
        self._lora = lora
        self._weights: Weights = {}
        self._root = ""

    def adopt(self, weights: Weights) -> None:
        """Sample from this adapter from now on. With the first, the server is put to the proof."""
        self.forget()
        self._root = self._root or proven_root(self._server, self._chat, self._lora, weights)
        self._weights = weights

    def forget(self) -> None:
        """Leave nothing on the server, since any round may be the last."""
        self._server.unload()

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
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
            tokens, log_probs = self._server.complete(
                prompt=draft.context,
                max_tokens=1 if draft.allowed else request.max_tokens - len(draft.answer.tokens),
                allowed_token_ids=draft.allowed,
                seed=int(draft.rng.integers(2**63)) if draft.rng else None,
                temperature=self._config.temperature if draft.rng else 0,
                top_p=self._config.top_p,
                # The draft looks for all of them, and drops what the server sampled after one.
                stop=list(request.stop_texts[:MOST_STOP_STRINGS]),
                stop_token_ids=sorted(self._chat.stops),
            )
            for token, log_prob in zip(tokens, log_probs, strict=True):
                if not draft.done:  # Its surprise is an unbiased guess at the entropy.
                    draft.take(token, log_prob, -log_prob)
        return draft.answer
