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
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_lite.errors import ClusterError

_POLL_SECONDS = 0.2
_BUFFER_BYTES = 2**22
"""With this much room in the socket, a batch or a checkpoint is sent without taking turns."""

_lifelines: set[int] = set()
"""Our ends of the pipes whose closing tells each child that this process has ended."""


def _close_lifelines() -> None:
    """In a fork that a user's code makes, which would otherwise keep our children alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_close_lifelines)


@dataclass
class _Call:
    """A call that has been sent, and its outcome once that is known."""

    timeout: float
    result: Any = None
    error: BaseException | None = None


class ChildProcess(contextlib.AbstractContextManager["ChildProcess"]):
    """The child is launched at once. It ends with `close`, or else with this process."""

    def __init__(self) -> None:
        self._socket, childs_socket = socket.socketpair()
        for end in (self._socket, childs_socket):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        lifeline, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        descriptors = [childs_socket.fileno(), lifeline]
        script = Path(__file__).with_name("child_main.py")
        self._process = subprocess.Popen(
            # -P keeps the script's folder, and so our module names, off its import path.
            [sys.executable, "-u", "-P", str(script), *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            # Ctrl-C is for this process to handle, and a simulator's own children end with ours.
            process_group=0,
        )
        childs_socket.close()
        os.close(lifeline)
        self._replies = self._socket.makefile("rb")
        self._awaited: _Call | None = None
        self._failure: BaseException | None = None
        self.check_stop: Callable[[], None] = lambda: None
        """Is called now and then during a wait, which it may end by raising."""
        self._socket.sendall(pickle.dumps(sys.path))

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
        if self._lifeline not in _lifelines or self._replies.closed:  # In a fork, it is not ours.
            return
        _lifelines.remove(self._lifeline)
        self._failure = self._failure or ClusterError("the worker process has been ended")
        with contextlib.suppress(ProcessLookupError, PermissionError):  # All are gone already.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._replies.close()
        self._socket.close()
        os.close(self._lifeline)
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
