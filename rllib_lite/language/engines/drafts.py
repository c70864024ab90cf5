"""An answer that is being generated, token by token.

Every engine uses `Draft`, so that all of them restrict and end an answer by the same rules.
"""

import numpy as np

from rllib_lite.language.chat.template import Chat, Tokens
from rllib_lite.language.engines.base import Answer, Request


class Draft:
    """The answer to `request` so far. An engine calls `take` until the draft is `done`."""

    def __init__(self, request: Request, chat: Chat) -> None:
        self.request = request
        self.answer = Answer()
        self.context = request.prompt
        """The prompt and the answer so far."""
        self.rng = None if request.seed is None else np.random.default_rng(request.seed)
        """The source of this answer's randomness. None if the answer is greedy."""
        self._chat = chat
        self._remainders = request.choices
        """What is left of each choice that the answer so far is a prefix of."""
        self._take_forced()

    @property
    def done(self) -> bool:
        """Whether the answer has ended, or has used up its tokens."""
        return self.answer.complete or len(self.answer.tokens) >= self.request.max_tokens

    @property
    def allowed(self) -> Tokens | None:
        """The tokens that may come next, or None if any may."""
        if not self._remainders:
            return None
        return tuple(sorted({remainder[0] for remainder in self._remainders}))

    def take(self, token: int, log_prob: float, entropy: float) -> None:
        """Add a sampled token, and then any tokens for which the choices leave no alternative."""
        self._append(token, log_prob, entropy)
        self._take_forced()

    def _take_forced(self) -> None:
        while not self.done:
            allowed = self.allowed
            if allowed is None or len(allowed) > 1:
                return
            self._append(allowed[0], log_prob=0.0, entropy=0.0)

    def _append(self, token: int, log_prob: float, entropy: float) -> None:
        answer = self.answer
        answer.allowed.append(self.allowed)
        answer.tokens.append(token)
        answer.log_probs.append(log_prob)
        answer.entropies.append(entropy)
        self.context += (token,)
        if self._remainders:
            self._remainders = [
                remainder[1:] for remainder in self._remainders if remainder[0] == token
            ]
            answer.complete = () in self._remainders
        else:
            answer.complete = token in self._chat.stops or self._has_stop_text()

    def _has_stop_text(self) -> bool:
        for stop in self.request.stop_texts:
            # A token has at least one byte, so a stop text that was just completed lies in these.
            tail = self.answer.tokens[-len(stop.encode()) - 1 :]
            if stop in self._chat.decode(tail):
                return True
        return False
