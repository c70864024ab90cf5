"""A stop is not lost where Python ignores exceptions: in a `__del__` method, or during a fork."""

import signal
import subprocess
import sys
import time

import pytest

from rllib_lite.base.interrupts import MAIN_THREAD


class RaisesWhenDropped:
    def __init__(self, exception):
        self.exception = exception

    def __del__(self):
        raise self.exception


@pytest.fixture
def ignored(monkeypatch):
    """The exceptions that Python would have printed as ignored."""
    exceptions = []
    monkeypatch.setattr(sys, "unraisablehook", lambda seen: exceptions.append(seen.exc_value))
    return exceptions


def test_an_ignored_stop_interrupts_the_next_wait(ignored):
    stop = KeyboardInterrupt()
    waited = False
    with pytest.raises(KeyboardInterrupt) as raised, MAIN_THREAD.interruptible(KeyboardInterrupt):
        RaisesWhenDropped(stop)
        time.sleep(20)
        waited = True
    assert raised.value is stop
    assert not waited
    assert ignored == []


def test_a_stop_ignored_in_the_last_moment_is_raised_once_as_the_block_ends():
    handler = signal.getsignal(signal.SIGUSR2)
    with pytest.raises(KeyboardInterrupt), MAIN_THREAD.interruptible(KeyboardInterrupt):
        RaisesWhenDropped(KeyboardInterrupt())
    time.sleep(0.2)  # A late signal would end this process.
    assert signal.getsignal(signal.SIGUSR2) == handler


def test_an_inner_block_keeps_the_stops_of_the_outer_one():
    with (
        pytest.raises(KeyboardInterrupt),
        MAIN_THREAD.interruptible(KeyboardInterrupt),
        MAIN_THREAD.interruptible(SystemExit),
    ):
        RaisesWhenDropped(KeyboardInterrupt())


def test_other_exceptions_stay_ignored(ignored):
    error = ValueError()
    with MAIN_THREAD.interruptible(KeyboardInterrupt):
        RaisesWhenDropped(error)
    assert ignored == [error]


SIGNAL_DURING_A_FORK = """
import ctypes, functools, os, sys

# It runs no Python code, so the signal's handler first runs in the next hook, which is logging's.
assert "logging" not in sys.modules
send_signal = functools.partial(ctypes.CDLL(None).kill, os.getpid(), int(sys.argv[1]))
os.register_at_fork(after_in_parent=send_signal)

import logging, subprocess, threading, time
import typer
from rllib_lite.cli.terminal import terminal

try:
    with terminal(as_json=False):
        subprocess.run(["true"], preexec_fn=lambda: None)  # As Ray starts its processes.
        time.sleep(20)
except typer.Exit as ending:
    thread = threading.Thread(target=logging.getLogger, args=["other"], daemon=True)
    thread.start()
    thread.join(5)
    assert not thread.is_alive(), "logging's lock was not released"
    sys.exit(ending.exit_code)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_fork_stops_a_command_and_other_threads_can_still_log(number):
    command = [sys.executable, "-c", SIGNAL_DURING_A_FORK, str(int(number))]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.stderr == "Interrupted.\n"
    assert ended.returncode == 128 + number


SIGTERM_AS_RAY_STARTS = """
import functools, os, signal, sys
from rllib_lite.cli.terminal import terminal
from rllib_lite.cluster.embedded import EMBEDDED
import ray, typer

terminate_once = functools.cache(lambda: os.kill(os.getpid(), signal.SIGTERM))
os.register_at_fork(after_in_parent=terminate_once)
try:
    with terminal(as_json=False):
        EMBEDDED.start(cpus=1, gpus=0)
except typer.Exit as ending:
    assert not EMBEDDED.running
    sys.exit(ending.exit_code)
"""


@pytest.mark.slow
def test_sigterm_stops_a_command_while_ray_forks_under_a_handler_of_its_own():
    command = [sys.executable, "-c", SIGTERM_AS_RAY_STARTS]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.stderr == "Interrupted.\n"
    assert ended.returncode == 128 + signal.SIGTERM
