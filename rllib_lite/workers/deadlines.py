"""A deadline for work that runs in this process, where there is no worker to kill."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator

from rllib_lite.cluster.waiting import DeadlineError

_SIGNAL = signal.SIGVTALRM  # Not SIGALRM, by which users' reward functions time themselves.
_REPEAT_SECONDS = 1


class _Overdue(BaseException):
    """No `Exception`, so that it passes through the user's own handlers."""


@contextlib.contextmanager
def deadline(seconds: float, who: str) -> Iterator[None]:
    """A signal ends a wait in the main thread. Another thread stops at its next line of Python."""
    thread, over = threading.get_ident(), threading.Event()
    is_main = threading.current_thread() is threading.main_thread()

    def interrupt(number: int, frame: object) -> None:
        if not over.is_set():
            raise _Overdue

    def watch() -> None:
        wait = min(seconds, threading.TIMEOUT_MAX)
        while not over.wait(wait):
            if is_main:
                signal.pthread_kill(thread, _SIGNAL)
            else:
                raising = ctypes.c_ulong(thread), ctypes.py_object(_Overdue)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(*raising)
            wait = _REPEAT_SECONDS

    before = signal.signal(_SIGNAL, interrupt) if is_main else None
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        try:
            yield
        finally:
            over.set()
    except _Overdue:
        raise DeadlineError(f"{who} gave no answer before the deadline") from None
    finally:
        over.set()
        watcher.join()
        if is_main:
            signal.signal(_SIGNAL, before)
