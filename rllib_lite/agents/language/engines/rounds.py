"""Running many episodes side by side, with one call of the engine for each round of answers."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from rllib_lite.agents.language.engines.base import Answer, Engine, Request

T = TypeVar("T")
Talking = Generator[Request | None, Any, T]
"""A coroutine that yields what it needs sampled and is sent the answer. It yields None to let
the others go on while its tools work."""


def converse(
    coroutines: Sequence[Talking[None]], engine: Engine, rng: np.random.Generator | None
) -> None:
    """Run all to their ends. Without `rng`, the likeliest tokens are taken.

    The engine gets a request of each at once, however long tools take. So its batches, and with
    them its rounding, never depend on timing.
    """
    answers: dict[Talking[None], Answer | None] = dict.fromkeys(coroutines)
    while answers:
        requests = _next_requests(answers)
        seeded = [
            replace(request, seed=int(rng.integers(2**63)) if rng else None)
            for request in requests.values()
        ]
        answers = dict(zip(requests, engine.generate(seeded) if seeded else (), strict=True))


def _next_requests(answers: dict[Talking[None], Answer | None]) -> dict[Talking[None], Request]:
    """Send each coroutine its answer, and run it until it has ended or makes a request."""
    requests: dict[Talking[None], Request] = {}
    busy = dict(answers)
    while busy:
        for coroutine, answer in list(busy.items()):
            try:
                request = coroutine.send(answer)
            except StopIteration:
                del busy[coroutine]
                continue
            if request is None:
                busy[coroutine] = None
            else:
                requests[coroutine] = request
                del busy[coroutine]
    return {coroutine: requests[coroutine] for coroutine in answers if coroutine in requests}
