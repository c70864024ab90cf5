"""Python child processes that end with their parent, even if it is killed or they are frozen.

The child runs this file by path, before it has the parent's import path. So the file imports
nothing but the standard library.
"""

import fcntl
import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import weakref
from typing import Any, NamedTuple

_closed_in_forks: weakref.WeakSet[socket.socket | io.FileIO] = weakref.WeakSet()


def _close_in_fork() -> None:
    for end in list(_closed_in_forks):
        end.close()


os.register_at_fork(after_in_child=_close_in_fork)


def keep_from_forks(end: socket.socket | io.FileIO) -> None:
    """Close `end` in every fork of this process, such as one that a user's code makes.

    A fork that held it open would hide this process's death from whoever has the other end.
    """
    _closed_in_forks.add(end)


def blocking_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that block, even if the user's code has set a default timeout."""
    first, second = socket.socketpair()
    first.setblocking(True)
    second.setblocking(True)
    return first, second


class Child(NamedTuple):
    """A running child, which leads a process group of its own."""

    process: subprocess.Popen[bytes]
    connection: socket.socket
    lifeline: io.FileIO
    """Our end of a pipe. When it closes, Linux ends the child's process group."""


def start_child(module: str, **popen_options: Any) -> Child:
    """Start a process that imports `module`, and calls its `main` with a socket to us."""
    connection, childs_connection = blocking_socket_pair()
    childs_lifeline, lifeline_descriptor = os.pipe()
    lifeline = io.FileIO(lifeline_descriptor, "w")
    keep_from_forks(lifeline)
    descriptors = [childs_connection.detach(), childs_lifeline]
    arguments = [module, *descriptors, *sys.path]
    try:
        process = subprocess.Popen(
            # -P keeps this file's folder, and so our module names, off the child's import path.
            [sys.executable, "-u", "-P", __file__, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            # Ctrl-C is for the parent to handle, and the child's own children end with it.
            process_group=0,
            **popen_options,
        )
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return Child(process, connection, lifeline)


def _be_the_child() -> None:
    module, connection_descriptor, lifeline, *import_path = sys.argv[1:]
    del sys.argv[1:]  # A user's module may parse the arguments when it is imported.
    sys.path[:] = import_path
    _end_with_parent(int(lifeline))
    connection = socket.socket(fileno=int(connection_descriptor))
    connection.set_inheritable(False)
    importlib.import_module(module).main(connection)


def _end_with_parent(lifeline: int) -> None:
    """Have Linux end this process group as soon as the other end of `lifeline` closes.

    A thread could not do that while frozen code holds the GIL.
    """
    os.set_inheritable(lifeline, False)
    signal.signal(signal.SIGIO, signal.SIG_DFL)  # By default, this signal ends a process.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())  # A negative owner is a process group.
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)  # Sends the owner SIGIO when the pipe closes.


if __name__ == "__main__":
    _be_the_child()
    os._exit(0)  # Threads that a user's code has started must not keep the process alive.
