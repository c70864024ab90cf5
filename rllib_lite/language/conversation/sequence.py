"""A token sequence: the context that a model was shown, with what it sampled along the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rllib_lite.language.chat.template import Tokens
from rllib_lite.language.engines.base import Answer


@dataclass
class TokenSequence:
    """Each token follows from all before it. It becomes one row of a batch."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    """For each token, whether the model chose it."""
    log_probs: list[float] = field(default_factory=list)
    """For each token. Those of the context have 0."""
    entropies: list[float] = field(default_factory=list)
    """For each token. Those of the context have 0."""
    allowed: dict[int, Tokens] = field(default_factory=dict)
    """By position, the tokens that sampling was restricted to."""
    rewards: dict[int, float] = field(default_factory=dict)
    """By position."""

    def add_context(self, tokens: Sequence[int], text: str) -> None:
        zeros = [0.0] * len(tokens)
        forced: list[Tokens | None] = [(token,) for token in tokens]
        self.add(Answer(list(tokens), zeros, zeros, forced), text)

    def add(self, answer: Answer, text: str) -> None:
        for position, allowed in enumerate(answer.allowed, len(self.tokens)):
            is_sampled = allowed is None or len(allowed) > 1
            self.sampled.append(is_sampled)
            if allowed and is_sampled:
                self.allowed[position] = allowed
        self.text += text
        self.tokens += answer.tokens
        self.log_probs += answer.log_probs
        self.entropies += answer.entropies
