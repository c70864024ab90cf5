"""The `Engine` that samples with transformers, in the collector's own process."""

from collections.abc import Sequence

import numpy as np
import torch

from rllib_lite.agents.language.cache import Contexts
from rllib_lite.agents.language.chat import Chat, Tokens
from rllib_lite.agents.language.engine import Answer, Request
from rllib_lite.agents.language.network import Network, entropy_of, restricted
from rllib_lite.errors import NonFiniteError


class _Draft:
    def __init__(self, request: Request, chat: Chat) -> None:
        self._request, self._chat, self._choices = request, chat, request.choices
        self.context, self.answer = request.prompt, Answer()
        self.rng = None if request.seed is None else np.random.default_rng(request.seed)
        self.row = 0
        self._take_forced()

    @property
    def done(self) -> bool:
        return self.answer.complete or len(self.answer.tokens) >= self._request.max_tokens

    @property
    def allowed(self) -> Tokens | None:
        return tuple(sorted({rest[0] for rest in self._choices})) or None

    def take(self, token: int, log_prob: float, entropy: float) -> None:
        self._append(token, log_prob, entropy)
        self._take_forced()

    def _take_forced(self) -> None:
        while not self.done and len(allowed := self.allowed or ()) == 1:
            self._append(allowed[0], 0.0, 0.0)

    def _append(self, token: int, log_prob: float, entropy: float) -> None:
        answer, stop = self.answer, self._request.stop_text
        answer.allowed.append(self.allowed)
        answer.tokens.append(token)
        answer.log_probs.append(log_prob)
        answer.entropies.append(entropy)
        self.context += (token,)
        if self._choices:
            self._choices = [rest[1:] for rest in self._choices if rest[0] == token]
            answer.complete = () in self._choices
        else:
            said = stop and stop in self._chat.decode(answer.tokens[-len(stop) :])
            answer.complete = bool(said) or token in self._chat.stops


class TransformersEngine:
    """Runs the model once for each distinct unfinished context."""

    def __init__(self, network: Network, chat: Chat) -> None:
        self._network, self._chat = network, chat
        self._contexts = Contexts(network)

    def forget(self) -> None:
        self._contexts = Contexts(self._network)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        drafts = [_Draft(request, self._chat) for request in requests]
        active, begun = [draft for draft in drafts if not draft.done], False
        while active:
            alike: dict[object, list[_Draft]] = {}
            for draft in active:
                key = (draft.context, draft.allowed) if self._network.shares else id(draft)
                alike.setdefault(key, []).append(draft)
            firsts = [members[0] for members in alike.values()]
            parents = [draft.row for draft in firsts] if begun else None
            logits = self._contexts.advance([draft.context for draft in firsts], parents)
            _sample(restricted(logits, [draft.allowed for draft in firsts]), list(alike.values()))
            self._contexts.remember({draft.row for draft in active if draft.done})
            active, begun = [draft for draft in active if not draft.done], True
        return [draft.answer for draft in drafts]


def _sample(log_probs: torch.Tensor, alike: Sequence[Sequence[_Draft]]) -> None:
    entropies = entropy_of(log_probs).tolist()
    if not np.isfinite(entropies).all():
        raise NonFiniteError(
            "the model's logits are NaN or infinite; lower algorithm.learning_rate"
        )
    for row, (own, members) in enumerate(zip(log_probs.cpu().numpy(), alike, strict=True)):
        mass = np.exp(own).cumsum(dtype=np.float64)
        for draft in members:
            draw = draft.rng and draft.rng.random() * mass[-1]
            token = int(own.argmax() if draw is None else mass.searchsorted(draw, "right"))
            draft.row = row
            draft.take(token, float(own[token]), entropies[row])
