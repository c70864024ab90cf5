"""Worker processes for many runs in a row, without loading torch again for each.

Loading takes seconds, which is as long as a short run trains. So a loaded child is kept, and each
run gets a fork of it. The fork answers on the child's socket while the child waits for it to end.
Nothing that a user's code does can reach the next run, since the child itself never runs any.
After each run it loads the compiled kernels that the fork needed, so that later forks have them.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import queue
import signal
import sys
from collections.abc import Callable
from typing import Any

import psutil

from rllib_lite import kernels
from rllib_lite.errors import ClusterError, Error
from rllib_lite.workers.hosts.base import CLOSE_SECONDS
from rllib_lite.workers.hosts.child_process import ChildProcess

_ENDED_ON_REQUEST = 93
"""The exit status of a fork that was asked to end. A user's code is unlikely to exit with it."""
_LOAD_SECONDS = 600
"""The limit for loading kernels. Without a cache on disk, Numba compiles them again."""


class LoadedProcesses(contextlib.AbstractContextManager["LoadedProcesses"]):
    """The children that wait for a run. They end with the `with` block. Threads may share this."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[ChildProcess] = queue.SimpleQueue()

    def take(self) -> ChildProcess:
        """An idle child, or else a new one."""
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return ChildProcess()

    def put_back(self, child: ChildProcess) -> None:
        """Keep `child` for a later run."""
        self._idle.put(child)

    def __exit__(self, *exception: object) -> None:
        while not self._idle.empty():
            self._idle.get().close()


class Fork:
    """One run's `WorkerProcess`, which is forked from one of `loaded` at its first call."""

    def __init__(self, loaded: LoadedProcesses) -> None:
        self._loaded = loaded
        self._child: ChildProcess | None = None
        self._is_closed = False
        self.check_stop: Callable[[], None] = lambda: None

    def start(self, pickled_call: bytes, timeout: float) -> Callable[[], Any]:
        """Send a pickled function, and return a function that waits for its result."""
        if self._is_closed:
            raise ClusterError("the worker process has been ended")
        if not self._child:
            self._child = self._loaded.take()
            self._child.check_stop = self.check_stop
            self._child.start(pickle.dumps(_begin_fork), timeout)
        return self._child.start(pickled_call, timeout)

    def close(self) -> None:
        """End the fork. If it is busy or lost, the child that it came from is killed with it."""
        child = self._child
        self._child = None
        self._is_closed = True
        if not child:
            return
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(child.close)
            if child.is_idle:
                with contextlib.suppress(Error, TimeoutError):
                    child.check_stop = lambda: None
                    modules = child.start(pickle.dumps(_kernels_in_use), CLOSE_SECONDS)()
                    child.start(pickle.dumps(_end_fork), CLOSE_SECONDS)()
                    load = functools.partial(_load_kernels, modules)
                    child.start(pickle.dumps(load), _LOAD_SECONDS)  # Nothing waits for it yet.
                    unless_kept.pop_all()
                    self._loaded.put_back(child)


def _begin_fork(state: object) -> None:
    """Return at once in a new fork, and in this process once that has ended.

    So the fork answers this call, and this process answers the call of `_end_fork`.
    """
    fork = os.fork()
    if not fork:
        return
    _, wait_status = os.waitpid(fork, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    if status == _ENDED_ON_REQUEST:
        return
    # End as the fork did, since the flow's process learns the cause of a crash from this process.
    if status < 0:
        faulthandler.disable()
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _kernels_in_use(state: object) -> list[str]:
    """The names of the modules of `kernels` that this process has loaded."""
    prefix = f"{kernels.__name__}."
    return [name.removeprefix(prefix) for name in list(sys.modules) if name.startswith(prefix)]


def _load_kernels(modules: list[str], state: object) -> None:
    for module in modules:
        kernels.why_unavailable(module)


def _end_fork(state: object) -> None:
    """End this fork, and all that it has started, such as a simulator."""
    kept = {os.getpid(), os.getppid()}
    for process_id in set(psutil.pids()) - kept:
        with contextlib.suppress(OSError):
            if os.getpgid(process_id) == os.getpgrp():
                os.kill(process_id, signal.SIGKILL)
    os._exit(_ENDED_ON_REQUEST)
