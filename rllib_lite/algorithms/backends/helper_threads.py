"""The threads that run a kernel beside the thread that called it.

Linux often wakes a thread on the core of the one that woke it, and leaves it there for longer than
an update takes. The two then take turns, and the update takes twice as long. So the helpers are
kept off the caller's core.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

_LIBC = ctypes.CDLL(None)
_CAN_CHOOSE_CORES = hasattr(os, "sched_setaffinity")


class HelperThreads:
    """Up to `count` threads, each of which is started when it is first needed."""

    def __init__(self, count: int) -> None:
        # The threads hold this list and not `self`, so they end once `self` is dropped.
        thread_ids: list[int] = []
        self._thread_ids = thread_ids
        self._pool = ThreadPoolExecutor(
            max(count, 1), "kernel", lambda: thread_ids.append(threading.get_native_id())
        )

    def start(self, calls: Sequence[Callable[[], object]]) -> list[Future[object]]:
        """Have the helpers begin on `calls`, on other cores than the caller's."""
        if calls and _CAN_CHOOSE_CORES:
            self._leave_callers_core()
        return [self._pool.submit(call) for call in calls]

    def _leave_callers_core(self) -> None:
        other_cores = os.sched_getaffinity(0) - {_LIBC.sched_getcpu()}
        for thread_id in self._thread_ids:
            # There may be no other core, or a sandbox may forbid the choice. Only speed is lost.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread_id, other_cores)
