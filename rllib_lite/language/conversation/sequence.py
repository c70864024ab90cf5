"""A token sequence: the context that a model was shown, with what it sampled along the way.

A `Dialogue` builds one or more of them for an episode, and each becomes one row of a batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rllib_lite.language.chat.template import Tokens
from rllib_lite.language.engines.base import Answer


@dataclass
class TokenSequence:
    """Tokens that the model saw as one context, with what training needs to know of each."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    """For each token, whether the model chose it."""
    log_probs: list[float] = field(default_factory=list)
    """For each token, its log-probability when it was sampled, or 0 if it was not sampled."""
    entropies: list[float] = field(default_factory=list)
    """For each token, the entropy that it was sampled with, or 0 if it was not sampled."""
    allowed: dict[int, Tokens] = field(default_factory=dict)
    """By position, the tokens that sampling was restricted to."""
    rewards: dict[int, float] = field(default_factory=dict)
    """By position, the reward of the turn that ends there."""

    def add_context(self, tokens: Sequence[int], text: str) -> None:
        """Append `tokens` that the model did not choose, and their `text`."""
        zeros = [0.0] * len(tokens)
        forced: list[Tokens | None] = [(token,) for token in tokens]
        self.add(Answer(list(tokens), zeros, zeros, forced), text)

    def add(self, answer: Answer, text: str) -> None:
        """Append an answer and its `text`. A token that had no alternative is not a sampled one."""
        for position, allowed in enumerate(answer.allowed, len(self.tokens)):
            is_sampled = allowed is None or len(allowed) > 1
            self.sampled.append(is_sampled)
            if allowed and is_sampled:
                self.allowed[position] = allowed
        self.text += text
        self.tokens += answer.tokens
        self.log_probs += answer.log_probs
        self.entropies += answer.entropies
