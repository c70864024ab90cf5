"""Running many episodes side by side, with one call of the engine for each round of answers.

An episode is written as a coroutine that yields a `Request` whenever it needs the model. `converse`
gathers the requests of all episodes into batches.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rllib_lite.base.seeds import derive_seed
from rllib_lite.language.engines.base import Answer, Engine, Request

T = TypeVar("T")
Talking = Generator[Request | None, Any, T]
"""A coroutine that yields what it needs sampled and is sent the answer. It yields None to let
the others go on while its tools work."""


def with_seeds(coroutine: Talking[None], noise_key: int | None, episode_id: int) -> Talking[None]:
    """`coroutine`, with a seed in each request. Without `noise_key`, they stay greedy.

    A seed derives from the key, the episode and the number of its earlier requests. So it does not
    depend on the collector, or on the episodes that are played beside this one.
    """
    answer = None
    requests_made = 0
    while True:
        try:
            request = coroutine.send(answer)
        except StopIteration:
            return
        if request is not None and noise_key is not None:
            seed = derive_seed(noise_key, "answer", episode_id, requests_made)
            request = replace(request, seed=seed)
            requests_made += 1
        answer = yield request


def converse(coroutines: Sequence[Talking[None]], engine: Engine) -> None:
    """Run all `coroutines` to their ends.

    The engine gets a request of each at once, however long tools take. So its batches, and with
    them its rounding, never depend on timing.
    """
    answers: dict[Talking[None], Answer | None] = dict.fromkeys(coroutines)
    while answers:
        requests = _next_requests(answers)
        if not requests:
            return
        generated = engine.generate(list(requests.values()))
        answers = dict(zip(requests, generated, strict=True))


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
    # The order of the batch must not depend on which coroutines had to wait for tools.
    return {coroutine: requests[coroutine] for coroutine in answers if coroutine in requests}
