"""Functions that set an alarm with `signal` run in the main thread, and all others in threads."""

import functools
import importlib
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import signal as set_handler

import numpy as np
import pytest

from rllib_lite.config.sections.language import CallsConfig
from rllib_lite.envs.text.calls import Calls, UserCall
from rllib_lite.user_code.alarms import can_set_alarm


def touch_handler():
    previous = set_handler(signal.SIGALRM, signal.SIG_IGN)
    set_handler(signal.SIGALRM, previous)


def touch_handler_unseen():
    globals()["touch_handler"]()


def note_thread(threads):
    threads.append("main" if threading.current_thread() is threading.main_thread() else "other")


def play(function, concurrency=4):
    """The scores of three calls in a row, and the thread of each time that `function` began."""
    threads = []
    calls = Calls(CallsConfig(concurrency=concurrency))
    call = UserCall(function, functools.partial(function, threads))
    return [calls.start(call)() for _ in range(3)], threads


def swallows_errors(threads):
    note_thread(threads)
    try:
        touch_handler()
    except Exception:
        return 0
    return 1


async def swallows_errors_async(threads):
    return swallows_errors(threads)


@pytest.mark.parametrize("concurrency", [0, 4])
@pytest.mark.parametrize("function", [swallows_errors, swallows_errors_async])
def test_each_call_of_a_function_with_an_alarm_is_made_once(function, concurrency):
    assert play(function, concurrency) == ([1, 1, 1], ["main"] * 3)


def test_an_alarm_is_found_in_a_library_that_the_function_imports(tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "timed_checker"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(
        "from .limits import limited\ndef check(): return limited(lambda: 1)\n"
    )
    (package / "limits.py").write_text(
        "def limited(function):\n"
        "    import signal\n"
        "    try: signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))\n"
        "    except ValueError: return 0\n"
        "    return function()\n"
    )
    monkeypatch.syspath_prepend(package.parent)
    importlib.invalidate_caches()

    def reward(threads):
        note_thread(threads)
        from timed_checker import check

        return check()

    assert "timed_checker" not in sys.modules
    assert play(reward) == ([1, 1, 1], ["main"] * 3)


class TimeLimit:
    def __enter__(self):
        signal.setitimer(signal.ITIMER_REAL, 0)


class Grader:
    def __call__(self):
        return self.grade()

    def grade(self):
        with TimeLimit():
            return 1

    def describe(self):
        return "no alarm here"


GRADERS = {"math": touch_handler}


def closing_over(function):
    return lambda: function()


@pytest.mark.parametrize(
    "function",
    [
        lambda: signal.alarm(0),
        lambda: GRADERS["math"](),
        lambda: Grader().grade(),
        lambda check=touch_handler: check(),
        Grader(),
        Grader().grade,
        closing_over(touch_handler),
        functools.partial(swallows_errors, []),
        functools.cache(touch_handler),
    ],
)
def test_the_scan_follows_each_kind_of_reference(function):
    assert can_set_alarm(function)


def uses_libraries(url):
    import no_such_module
    import requests
    import torch

    return requests.post(url).json(), torch.tensor(np.mean([1])).softmax(0), no_such_module


@pytest.mark.parametrize(
    "function",
    [uses_libraries, lambda pid: os.kill(pid, signal.SIGKILL), Grader().describe, len],
)
def test_the_scan_passes_ordinary_functions(function):
    assert not can_set_alarm(function)


def test_ordinary_functions_share_state_in_threads():
    def reward(threads):
        note_thread(threads)
        return len(threads)

    assert play(reward) == ([1, 2, 3], ["other"] * 3)


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
@pytest.mark.parametrize(("is_async", "concurrency"), [(False, 4), (True, 4), (True, 0)])
def test_an_alarm_that_the_scan_misses_still_scores_rightly(swallowed, is_async, concurrency):
    def reward(threads):
        note_thread(threads)
        try:
            touch_handler_unseen()
        except swallowed:
            return 0
        return 1

    async def async_reward(threads):
        return reward(threads)

    function = async_reward if is_async else reward
    assert not can_set_alarm(function)
    assert play(function, concurrency) == ([1, 1, 1], ["other", "main", "main", "main"])


def test_the_guard_leaves_other_threads_and_forked_processes_alone():
    def forks(threads):
        process = multiprocessing.get_context("fork").Process(target=touch_handler_unseen)
        process.start()
        process.join()
        return process.exitcode

    assert play(forks)[0] == [0, 0, 0]
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(touch_handler).result()
