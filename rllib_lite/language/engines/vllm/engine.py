"""The `Engine` that samples on vLLM servers.

Prompts and answers travel as token ids, so the server's chat template plays no part.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.errors import RunError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.language.engines.vllm.delivery import Delivery
from rllib_lite.language.engines.vllm.settings import MOST_STOP_STRINGS

_MOST_REQUESTS = 256
"""How many requests a collector has under way for each server, each in a thread."""
_MOST_ATTEMPTS = 3
"""How often a round is sampled, if the servers lose our weights meanwhile."""


class VLLMEngine:
    """Shares each round of requests among so many `servers`, which `delivery` keeps supplied."""

    def __init__(
        self, config: LanguageConfig, chat: Chat, delivery: Delivery, servers: int
    ) -> None:
        self._config = config
        self._chat = chat
        self._delivery = delivery
        self._servers = servers

    def forget(self) -> None:
        """Leave nothing on the servers that need not stay."""
        self._delivery.withdraw()

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer all `requests` side by side, once every server has our weights."""
        # Neighbours go to the same server, since a group's answers share their prompt.
        servers = [index * self._servers // len(requests) for index in range(len(requests))]
        pool = ThreadPoolExecutor(_MOST_REQUESTS * self._servers)
        try:
            for _ in range(_MOST_ATTEMPTS):
                self._delivery.deliver()
                answers = list(pool.map(self._answer, requests, servers))
                if self._delivery.has_stayed_loaded():
                    return answers
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        raise RunError(
            "vLLM keeps losing this run's weights. Give each server's own address in "
            "language.vllm.url, and the same language.vllm.adapter_dir to all runs that use it"
        )

    def _answer(self, request: Request, server: int) -> Answer:
        """A restricted answer takes a call for each token, and a free one a single call."""
        draft = Draft(request, self._chat)
        while not draft.done:
            tokens_left = request.max_tokens - len(draft.answer.tokens)
            tokens, log_probs = self._delivery.complete(
                server,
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
