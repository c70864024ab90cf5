"""The `Engine` seam: given weights and token ids, what comes next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rllib_lite.language.chat.template import Tokens


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    max_tokens: int
    choices: Sequence[Tokens] = ()
    """If given, the answer is one of these. None of them starts with another."""
    stop_texts: Sequence[str] = ()
    goes_on: bool = True
    """Whether a later prompt may continue this answer."""
    seed: int | None = None
    """None takes the likeliest token."""


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """Under the temperature and the restriction to `choices`."""
    entropies: list[float] = field(default_factory=list)
    allowed: list[Tokens | None] = field(default_factory=list)
    """What each token was chosen among. Where that is one token, nothing was sampled."""
    complete: bool = False
    """False if `max_tokens` ended it."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """May keep what it computed for the next call, whose prompts often go on from these."""

    def forget(self) -> None:
        """Drop what was kept."""
