"""A child process that runs pickled functions, one at a time, and that can be killed.

The child runs `child_main.py`. This module imports little, so that a command can launch the child
first, and both processes then load their libraries at the same time.
"""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rllib_lite.base.children import start_child
from rllib_lite.errors import ClusterError

_POLL_SECONDS = 0.2
SOCKET_BUFFER_BYTES = 2**22
"""With this much room in the socket, a batch or a checkpoint is sent without taking turns."""


@dataclass
class _Call:
    """A call that has been sent, and its outcome once that is known."""

    timeout: float
    result: Any = None
    error: BaseException | None = None


class ChildProcess(contextlib.AbstractContextManager["ChildProcess"]):
    """The child is launched at once. It ends with `close`, or else with this process."""

    def __init__(self) -> None:
        self._process, self._socket, self._lifeline = start_child(f"{__package__}.child_main")
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        self._replies = self._socket.makefile("rb")
        self._awaited: _Call | None = None
        self._failure: BaseException | None = None
        self.check_stop: Callable[[], None] = lambda: None
        """Is called now and then during a wait, which it may end by raising."""

    @property
    def is_idle(self) -> bool:
        """Whether it has answered all calls, and has not been given up."""
        return not (self._awaited or self._failure)

    def start(self, pickled_call: bytes, timeout: float) -> Callable[[], Any]:
        """Send a pickled function, once the one before it has ended.

        Returns a function that waits for its result. That raises the call's own error, a
        `ClusterError` if the child is lost, or `TimeoutError` after `timeout` seconds.
        """
        self._take_reply()
        call = _Call(timeout, error=self._failure)
        if not self._failure:
            self._awaited = call
            with self._ending_on_failure(call):
                self._socket.settimeout(min(timeout, threading.TIMEOUT_MAX))
                self._socket.sendall(pickle.dumps(pickled_call))

        def result() -> Any:
            if call is self._awaited:
                self._take_reply()
            if call.error:
                raise call.error
            return call.result

        return result

    def close(self) -> None:
        """Kill the child, and all that it has started."""
        if self._lifeline.closed:  # As it also is in a fork, whose child this is not.
            return
        self._failure = self._failure or ClusterError("the worker process has been ended")
        with contextlib.suppress(ProcessLookupError, PermissionError):  # All are gone already.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._replies.close()
        self._socket.close()
        self._lifeline.close()
        self._process.wait()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_reply(self) -> None:
        """Wait for the call that is under way, if one is, and note its outcome."""
        call = self._awaited
        if call is None:
            return
        with self._ending_on_failure(call):
            self._wait_until_readable(call.timeout)
            call.result, call.error = pickle.loads(pickle.load(self._replies))
            self._awaited = None

    def _wait_until_readable(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        self.check_stop()
        while not poller.poll(_POLL_SECONDS * 1000):
            self.check_stop()
            if self._process.poll() is not None:  # A child of its own may keep the socket open.
                raise EOFError
            if time.monotonic() > deadline:
                raise TimeoutError

    @contextlib.contextmanager
    def _ending_on_failure(self, call: _Call) -> Iterator[None]:
        """After any failure in the block, messages may be half sent, so the child is given up."""
        try:
            yield
        except BaseException as error:
            is_lost = isinstance(error, EOFError | ConnectionError | pickle.UnpicklingError)
            self._failure = self._loss() if is_lost else error
            call.error = self._failure
            self._awaited = None
            self.close()
            if not isinstance(error, Exception):  # Such as Ctrl-C.
                self._failure = ClusterError("the worker process has been ended")
                call.error = self._failure
                raise

    def _loss(self) -> ClusterError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode or 0
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return ClusterError(f"the worker process was lost: it ended with {cause}")
