"""The worker process's program. `child_process.py` runs it by path, with two descriptors.

The first is a socket, on which it gets the import path and then one function after another. The
second is a pipe that closes when the flow's process ends.
"""

import faulthandler
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any


def main() -> None:
    """Load the roles' libraries, and then answer calls until the socket closes."""
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    connection.setblocking(True)  # It is not, if the user's code has set a default timeout.
    _end_with_parent(lifeline=int(sys.argv[2]))
    faulthandler.enable()  # If a simulator crashes, this prints the line that called it.
    requests = connection.makefile("rb")
    sys.path[:] = pickle.load(requests)

    gc.disable()  # Loading makes millions of objects and next to no garbage.
    import rllib_lite.workers.collector
    import rllib_lite.workers.learner  # noqa: F401

    gc.freeze()
    gc.enable()
    state: dict[str, Any] = {}
    while requests.peek(1):
        connection.sendall(pickle.dumps(_answer(pickle.load(requests), state)))


def _end_with_parent(lifeline: int) -> None:
    """Have Linux end this process and its children as soon as the other end of `lifeline` closes.

    A thread could not do that while a frozen simulator holds the GIL.
    """
    signal.signal(signal.SIGIO, signal.SIG_DFL)  # By default, this signal ends a process.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())  # A negative owner is a process group.
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)  # Sends the owner SIGIO when the pipe closes.


def _answer(pickled_call: bytes, state: dict[str, Any]) -> bytes:
    """Call the function with `state`, and return its result and its error as a pickled pair."""
    from rllib_lite.errors import Error, RunError

    try:
        return pickle.dumps((pickle.loads(pickled_call)(state), None))
    except Error as error:
        return pickle.dumps((None, error))
    except Exception:
        failure = RunError(f"the worker process failed:\n{traceback.format_exc().rstrip()}")
        return pickle.dumps((None, failure))


if __name__ == "__main__":
    main()
    os._exit(0)  # A simulator's threads must not keep the process alive.
