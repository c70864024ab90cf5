"""Deadlines for a role that runs in the flow's own process, where there is no worker to kill.

In the main thread, `signal_deadline` interrupts the call with a signal. Python runs signal handlers
only there, so a call from any other thread goes to a `RoleThread`, which is abandoned if it is
late. Python cannot end a thread: an abandoned one runs on until its call returns, if it ever does.
"""

import concurrent.futures
import contextlib
import contextvars
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from rllib_lite.cluster.waiting import DeadlineError
from rllib_lite.errors import ClusterError
from rllib_lite.storage import Storage

R = TypeVar("R")

_SIGNAL = signal.SIGVTALRM  # Not SIGALRM, by which users' reward functions time themselves.
_REPEAT_SECONDS = 1
"""The signal is sent again after this long, in case a bare `except` has swallowed it."""


class _Overdue(BaseException):
    """Raised by the signal handler. Not an `Exception`, so it passes the user's own handlers."""


@contextlib.contextmanager
def signal_deadline(seconds: float, who: str) -> Iterator[None]:
    """Raise `DeadlineError`, naming `who`, if the block takes too long. Main thread only."""
    main_thread = threading.get_ident()
    finished = threading.Event()

    def interrupt(number: int, frame: object) -> None:
        if not finished.is_set():
            raise _Overdue

    def watch() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not finished.wait(wait):
            signal.pthread_kill(main_thread, _SIGNAL)
            wait = _REPEAT_SECONDS

    previous_handler = signal.signal(_SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        try:
            yield
        finally:
            finished.set()
    except _Overdue:
        raise _deadline_error(who) from None
    finally:
        finished.set()  # The signal may have come just before the first `set`.
        watcher.join()
        signal.signal(_SIGNAL, previous_handler)


class RoleThread:
    """A daemon thread that makes one role's calls, so that the caller can give up on a late one.

    It starts with the first call and makes all later ones, since some environments work only in
    the thread that created them. `who` names the role in errors.
    """

    def __init__(self, who: str) -> None:
        self._who = who
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.is_abandoned = False

    def call(self, function: Callable[[], R], seconds: float) -> R:
        """Return `function()`, or abandon the thread and raise `DeadlineError` after `seconds`."""
        self.refuse_if_abandoned()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name=self._who, daemon=True)
            self._thread.start()
        future: Future[R] = Future()
        context = contextvars.copy_context()  # So that warnings reach the caller's flow run.

        def resolve() -> None:
            try:
                future.set_result(context.run(function))
            except BaseException as error:
                future.set_exception(error)

        self._calls.put(resolve)
        try:
            concurrent.futures.wait([future], min(seconds, threading.TIMEOUT_MAX))
        finally:
            self.is_abandoned = not future.done()
        if self.is_abandoned:
            raise _deadline_error(self._who)
        return future.result()

    def refuse_if_abandoned(self) -> None:
        """Raise if a call has missed its deadline, and so may still be changing the role."""
        if self.is_abandoned:
            raise ClusterError(f"{self._who} was abandoned after it missed a deadline")

    def guard(self, storage: Storage) -> Storage:
        """`storage` for the role to use, which refuses every request once it is abandoned.

        A call that was only slow would otherwise write over the files of its retry.
        """
        return cast(Storage, _GuardedStorage(storage, self.refuse_if_abandoned))

    def close(self) -> None:
        """Let the thread end after its current call, without waiting for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        for resolve in iter(self._calls.get, None):
            resolve()


class _GuardedStorage:
    """A `Storage` that calls `check` before each use."""

    def __init__(self, storage: Storage, check: Callable[[], None]) -> None:
        self._storage = storage
        self._check = check

    def __getattr__(self, name: str) -> Any:
        self._check()
        return getattr(self._storage, name)


def _deadline_error(who: str) -> DeadlineError:
    return DeadlineError(f"{who} gave no answer before the deadline")
