"""How often, and after what waits, calls of users' code and requests to vLLM are made again."""

import asyncio
import io
import json
import threading
import time
import urllib.error
import urllib.request

import pytest

from rllib_lite.config.sections.language import CallsConfig, LanguageConfig
from rllib_lite.envs.text.calls import Calls, UserCall
from rllib_lite.errors import RunError
from rllib_lite.language.engines.vllm.adapter_slot import AdapterSlot
from rllib_lite.language.engines.vllm.server import VLLMServer


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep of ours, which takes no time. Other threads really sleep."""
    seconds = []
    our_threads = (threading.current_thread().name, "calls")
    real_sleep = time.sleep
    real_async_sleep = asyncio.sleep

    def sleep(duration):
        if threading.current_thread().name in our_threads:
            seconds.append(duration)
        else:
            real_sleep(duration)

    async def async_sleep(duration, result=None):
        if threading.current_thread().name in our_threads:
            return seconds.append(duration)
        return await real_async_sleep(duration, result)

    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(asyncio, "sleep", async_sleep)
    return seconds


@pytest.mark.parametrize("concurrency", [0, 4])
@pytest.mark.parametrize(
    ("final", "expected_waits"), [((), [0.25, 0.5, 1, 2, 4, 8, 16, 30]), ((KeyError,), [])]
)
def test_waits_double_and_the_last_failure_is_returned(waits, concurrency, final, expected_waits):
    attempts = []

    def fails():
        attempts.append(1)
        raise KeyError(len(attempts))

    calls = Calls(CallsConfig(concurrency=concurrency, retries=8))
    failure = calls.start(UserCall(fails, fails, final))()
    assert waits == expected_waits
    assert failure.error.args == (len(expected_waits) + 1,)


def test_an_interrupt_is_not_retried(waits):
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Calls(CallsConfig(concurrency=0)).start(UserCall(interrupted, interrupted))
    assert waits == []


def server_that_answers(monkeypatch, statuses):
    """A client whose requests get these HTTP statuses, which are taken from the list."""

    def urlopen(request, timeout):
        status = statuses.pop(0)
        if status != 200:
            raise urllib.error.HTTPError(request.full_url, status, "", {}, io.BytesIO(b"no"))
        choice = {"token_ids": [7], "logprobs": {"token_logprobs": [-1.0]}}
        return io.BytesIO(json.dumps({"choices": [choice]}).encode())

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    config = LanguageConfig(model="tiny")
    return AdapterSlot(config, VLLMServer(config, config.vllm.url, "vllm serve"))


def test_a_server_that_is_away_is_asked_every_second(monkeypatch, waits):
    server = server_that_answers(monkeypatch, [500, 503, 404, 200])
    assert server.complete(prompt=[1]) == ([7], [-1.0])
    assert waits == [1, 1]  # A lost adapter is loaded again at once.


@pytest.mark.parametrize(
    ("statuses", "message"),
    [([400], r"refuses a request \(400 no\)"), ([404] * 3, "keeps losing its adapter")],
)
def test_a_refusal_is_not_waited_out(monkeypatch, waits, statuses, message):
    statuses = list(statuses)
    with pytest.raises(RunError, match=message):
        server_that_answers(monkeypatch, statuses).complete(prompt=[1])
    assert (statuses, sum(waits)) == ([], 0)
