"""The `Engine` that samples with transformers, in the collector's own process.

All unfinished answers advance by one token for each forward pass. `cache.py` keeps their keys and
values.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rllib_lite.errors import NonFiniteError
from rllib_lite.language.chat.template import Chat
from rllib_lite.language.engines.base import Answer, Request
from rllib_lite.language.engines.cache import Contexts
from rllib_lite.language.engines.drafts import Draft
from rllib_lite.language.model.logits import restricted
from rllib_lite.language.model.network import LanguageNetwork

_GREEDY = -1.0
"""Stands in place of a random draw, to ask for the likeliest token."""


class TransformersEngine:
    """Runs the model once for each distinct unfinished context."""

    def __init__(self, network: LanguageNetwork, chat: Chat, top_p: float) -> None:
        self._network = network
        self._chat = chat
        self._top_p = top_p
        self._contexts = Contexts(network)

    def forget(self) -> None:
        """Drop the key-value cache."""
        self._contexts = Contexts(self._network)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer all `requests` in one batch, which shrinks as answers end."""
        drafts = [Draft(request, self._chat) for request in requests]
        active = [draft for draft in drafts if not draft.done]
        row_of: dict[Draft, int] = {}
        while active:
            rows = self._batch_rows(active)
            leaders = [members[0] for members in rows]
            parents = [row_of[draft] for draft in leaders] if row_of else None
            logits = self._contexts.advance([draft.context for draft in leaders], parents)
            self._sample(restricted(logits, [draft.allowed for draft in leaders]), rows)

            row_of = {draft: row for row, members in enumerate(rows) for draft in members}
            continued_later = [draft for draft in active if draft.done and draft.request.goes_on]
            self._contexts.remember({row_of[draft] for draft in continued_later})
            active = [draft for draft in active if not draft.done]
        return [draft.answer for draft in drafts]

    def _batch_rows(self, drafts: Sequence[Draft]) -> list[list[Draft]]:
        """The drafts of each row of the batch. Those with the same next distribution share one."""
        if not self._network.shares:
            return [[draft] for draft in drafts]
        rows: dict[object, list[Draft]] = {}
        for draft in drafts:
            rows.setdefault((draft.context, draft.allowed), []).append(draft)
        return list(rows.values())

    def _sample(self, log_probs: Tensor, rows: Sequence[Sequence[Draft]]) -> None:
        """Give each draft its next token. Only the chosen tokens leave the model's device."""
        probs = log_probs.exp()
        entropies = (-(probs * log_probs).sum(1)).tolist()
        if not np.isfinite(entropies).all():
            raise NonFiniteError(
                "the model's logits are NaN or infinite; lower algorithm.learning_rate"
            )
        most_members = max(len(members) for members in rows)
        draws = np.full((len(rows), most_members), _GREEDY)
        for row, members in enumerate(rows):
            draws[row, : len(members)] = [
                draft.rng.random() if draft.rng else _GREEDY for draft in members
            ]
        tokens = drawn(probs, torch.from_numpy(draws).to(probs.device), self._top_p)
        chosen_tokens = tokens.tolist()
        chosen_log_probs = log_probs.gather(1, tokens).tolist()
        for row, members in enumerate(rows):
            for column, draft in enumerate(members):
                token = chosen_tokens[row][column]
                draft.take(token, chosen_log_probs[row][column], entropies[row])


def drawn(probs: Tensor, draws: Tensor, top_p: float) -> Tensor:
    """Sample a token for each draw, by inverting the cumulative distribution of its row.

    Args:
        probs: The probabilities, [rows, vocabulary].
        draws: Uniform numbers in [0, 1), [rows, draws]. A negative one takes the likeliest token.
        top_p: Only the likeliest tokens that together reach this probability are sampled.
    """
    if top_p < 1:
        ranked, order = probs.sort(dim=1, descending=True, stable=True)
        outside_top_p = ranked.cumsum(1) - ranked >= top_p
        probs = probs.scatter(1, order, ranked.masked_fill(outside_top_p, 0))
    cumulative = probs.cumsum(1, dtype=torch.float64)
    total = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, draws * total, right=True)
    return torch.where(draws < 0, probs.argmax(1, keepdim=True), tokens)
