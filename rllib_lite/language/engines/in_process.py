"""The `Engine` that samples with transformers, in the collector's own process."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rllib_lite.errors import NonFiniteError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.engines.cache import Contexts
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.language.model.network import LanguageNetwork, restricted


class TransformersEngine:
    """Runs the model once for each distinct unfinished context."""

    def __init__(self, network: LanguageNetwork, chat: Chat, top_p: float) -> None:
        self._network, self._chat, self._top_p = network, chat, top_p
        self._contexts = Contexts(network)

    def forget(self) -> None:
        self._contexts = Contexts(self._network)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        drafts = [Draft(request, self._chat) for request in requests]
        active, rows = [draft for draft in drafts if not draft.done], dict[Draft, int]()
        while active:
            alike: dict[object, list[Draft]] = {}
            for draft in active:
                key = (draft.context, draft.allowed) if self._network.shares else id(draft)
                alike.setdefault(key, []).append(draft)
            firsts = [members[0] for members in alike.values()]
            parents = [rows[draft] for draft in firsts] if rows else None
            logits = self._contexts.advance([draft.context for draft in firsts], parents)
            rows = {draft: row for row, members in enumerate(alike.values()) for draft in members}
            self._sample(restricted(logits, [draft.allowed for draft in firsts]), [*alike.values()])
            self._contexts.remember({rows[d] for d in active if d.done and d.request.goes_on})
            active = [draft for draft in active if not draft.done]
        return [draft.answer for draft in drafts]

    def _sample(self, log_probs: Tensor, alike: Sequence[Sequence[Draft]]) -> None:
        """On the model's device, which only the chosen tokens leave."""
        probs = log_probs.exp()
        entropies = (-(probs * log_probs).sum(1)).tolist()
        if not np.isfinite(entropies).all():
            raise NonFiniteError(
                "the model's logits are NaN or infinite; lower algorithm.learning_rate"
            )
        draws = np.full((len(alike), max(map(len, alike))), -1.0)
        for row, members in enumerate(alike):
            draws[row, : len(members)] = [d.rng.random() if d.rng else -1 for d in members]
        tokens = drawn(probs, torch.from_numpy(draws).to(probs.device), self._top_p)
        chosen, their_log_probs = tokens.tolist(), log_probs.gather(1, tokens).tolist()
        for row, members in enumerate(alike):
            for at, draft in enumerate(members):
                draft.take(chosen[row][at], their_log_probs[row][at], entropies[row])


def drawn(probs: Tensor, draws: Tensor, top_p: float) -> Tensor:
    """A token of each row for each of its `draws` in [0, 1). A negative one takes the likeliest."""
    if top_p < 1:
        ranked, order = probs.sort(dim=1, descending=True, stable=True)
        outside = ranked.cumsum(1) - ranked >= top_p
        probs = probs.scatter(1, order, ranked.masked_fill(outside, 0))
    mass = probs.cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, draws * mass[:, -1:], right=True)
    return torch.where(draws < 0, probs.argmax(1, keepdim=True), tokens)
