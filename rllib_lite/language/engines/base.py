"""The `Engine` seam: given the token ids of prompts, sample the tokens that come next.

An engine knows nothing of episodes or messages. `in_process.py` and `vllm/` implement it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rllib_lite.language.chat.template import Tokens


@dataclass(frozen=True)
class Request:
    """A prompt to sample one answer for, and the rules for that answer."""

    prompt: Tokens
    max_tokens: int
    choices: Sequence[Tokens] = ()
    """If given, the answer is one of these. None of them starts with another."""
    stop_texts: Sequence[str] = ()
    """A free answer ends with the token that completes any of these."""
    goes_on: bool = True
    """Whether a later prompt may continue this answer."""
    seed: int | None = None
    """Seeds the sampling. With None, the likeliest token is always taken."""


@dataclass
class Answer:
    """The tokens that answer a request. Each list has an entry for each token."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    """The log-probabilities after the temperature and the restriction to `choices`."""
    entropies: list[float] = field(default_factory=list)
    allowed: list[Tokens | None] = field(default_factory=list)
    """What each token was chosen among. Where that is one token, nothing was sampled."""
    complete: bool = False
    """False if `max_tokens` ended it."""


class Engine(Protocol):
    """Samples answers from the current policy."""

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer each request.

        The engine may keep a cache for the next call, whose prompts often continue these.
        """

    def forget(self) -> None:
        """Drop whatever has been kept for later calls."""
