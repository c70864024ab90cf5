"""An answer in the making. Every engine ends it, and restricts its tokens, by these rules."""

import numpy as np

from rllib_lite.language.chat.template import Chat, Tokens
from rllib_lite.language.engines.base import Answer, Request


class Draft:
    def __init__(self, request: Request, chat: Chat) -> None:
        self.request, self._chat, self._choices = request, chat, request.choices
        self.context, self.answer = request.prompt, Answer()
        self.rng = None if request.seed is None else np.random.default_rng(request.seed)
        self._take_forced()

    @property
    def done(self) -> bool:
        return self.answer.complete or len(self.answer.tokens) >= self.request.max_tokens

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
        answer = self.answer
        answer.allowed.append(self.allowed)
        answer.tokens.append(token)
        answer.log_probs.append(log_prob)
        answer.entropies.append(entropy)
        self.context += (token,)
        if self._choices:
            self._choices = [rest[1:] for rest in self._choices if rest[0] == token]
            answer.complete = () in self._choices
        else:
            answer.complete = token in self._chat.stops or any(
                stop in self._chat.decode(answer.tokens[-len(stop.encode()) - 1 :])
                for stop in self.request.stop_texts
            )
