"""Stopping the main thread with an exception, which must not get lost on the way.

A signal's handler raises its exception in whatever Python code runs next. If that is a `__del__`
method, a weak reference's callback or a hook of `os.register_at_fork`, Python prints the exception
and carries on. Imports run such callbacks, and Ray forks as it starts, so this does happen.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator

_INTERRUPT_SIGNAL = signal.SIGUSR2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, _INTERRUPT_SIGNAL)
_AGAIN_SECONDS = 0.05
"""How long after Python has ignored a stop it is raised again."""


def in_main_thread() -> bool:
    """Whether the caller is in the main thread, the only one that a signal can interrupt."""
    return threading.current_thread() is threading.main_thread()


class MainThread:
    """Raises exceptions in the main thread. A process has one, so use `MAIN_THREAD`."""

    def __init__(self) -> None:
        self._requested: BaseException | None = None

    def interrupt(self, stop: BaseException) -> None:
        """From another thread, raise `stop` in the main one, which must be `interruptible`."""
        self._requested = stop
        self._send_signal()

    @contextlib.contextmanager
    def interruptible(self, *stops: type[BaseException]) -> Iterator[None]:
        """Let `interrupt` reach the block, and raise any of `stops` again if Python ignores it.

        Blocks may be nested. Outside the main thread, this does nothing.
        """
        if not in_main_thread():
            yield
            return
        _hold_signals_during_forks()
        previous_hook = sys.unraisablehook
        timers: list[threading.Timer] = []

        def raise_again(ignored: "sys.UnraisableHookArgs") -> None:
            if not (isinstance(ignored.exc_value, stops) and in_main_thread()):
                previous_hook(ignored)
                return
            self._requested = ignored.exc_value
            # Raised at once, in this hook, it would be ignored again.
            timer = threading.Timer(_AGAIN_SECONDS, self._send_signal)
            timer.daemon = True
            timer.start()
            timers.append(timer)

        previous_handler = signal.signal(_INTERRUPT_SIGNAL, lambda *_: self._raise_requested())
        sys.unraisablehook = raise_again
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            for timer in timers:  # Without its handler, the signal would end the process.
                timer.cancel()
                timer.join()
            signal.signal(_INTERRUPT_SIGNAL, previous_handler)
            self._raise_requested()

    def _send_signal(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT_SIGNAL)

    def _raise_requested(self) -> None:
        requested = self._requested
        self._requested = None
        if requested:
            raise requested


MAIN_THREAD = MainThread()


@functools.cache
def _hold_signals_during_forks() -> None:
    """From now on, make the signals that stop the main thread wait until its fork is over.

    A fork is slow, so a signal often arrives during one. The next Python code is the hook by which
    `logging` releases its lock. If that is interrupted, every other thread that logs may hang.
    The hooks of this function are registered later than that one, and so they enclose it.
    """
    held: list[int] = []
    handlers_set_aside = contextlib.ExitStack()

    def before() -> None:
        if not in_main_thread():
            return
        held.clear()
        for number in _STOP_SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                handlers_set_aside.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, frame: held.append(number))

    def after_in_parent() -> None:
        if not in_main_thread():
            return
        handlers_set_aside.close()
        for number in held:
            signal.raise_signal(number)  # Python ignores its stop here too, so it is raised again.

    os.register_at_fork(
        before=before, after_in_parent=after_in_parent, after_in_child=handlers_set_aside.close
    )
