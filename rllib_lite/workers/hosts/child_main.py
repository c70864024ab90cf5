"""The worker process's program, which answers the calls of a `ChildProcess`."""

import faulthandler
import gc
import pickle
import socket
import traceback
from typing import Any

from rllib_lite.errors import Error, RunError
from rllib_lite.workers.hosts.child_process import SOCKET_BUFFER_BYTES


def main(connection: socket.socket) -> None:
    """Load the roles' libraries, and then answer calls until the socket closes."""
    faulthandler.enable()  # If a simulator crashes, this prints the line that called it.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
    requests = connection.makefile("rb")

    gc.disable()  # Loading makes millions of objects and next to no garbage.
    import rllib_lite.workers.collector
    import rllib_lite.workers.learner  # noqa: F401

    gc.freeze()
    gc.enable()
    state: dict[str, Any] = {}
    while requests.peek(1):
        connection.sendall(pickle.dumps(_answer(pickle.load(requests), state)))


def _answer(pickled_call: bytes, state: dict[str, Any]) -> bytes:
    """Call the function with `state`, and return its result and its error as a pickled pair."""
    try:
        return pickle.dumps((pickle.loads(pickled_call)(state), None))
    except Error as error:
        return pickle.dumps((None, error))
    except Exception:
        failure = RunError(f"the worker process failed:\n{traceback.format_exc().rstrip()}")
        return pickle.dumps((None, failure))
