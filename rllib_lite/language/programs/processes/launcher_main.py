"""The launcher's program. A `Launcher` tells it what to import, and then sends it episodes.

The launcher imports the user's function once, and forks a keeper for each episode. The keeper forks
the program, reports how it ended, and kills all that it has started. A keeper runs none of the
user's code, so it cannot be frozen by it. The launcher has a keeper of its own, since importing the
function may start processes too.
"""

import asyncio
import contextlib
import ctypes
import gc
import importlib
import inspect
import json
import os
import pickle
import random
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

import cloudpickle
import psutil

from rllib_lite.base.import_strings import import_callable
from rllib_lite.errors import InputError

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_CLIENT_PACKAGES = ("openai", "httpx", "httpx2", "httpcore", "httpcore2", "h11", "anyio", "certifi")
Function = Callable[..., Any]
Job = dict[str, Any]
"""What `Launcher.launch` sends for one episode."""


def main(control: socket.socket) -> None:
    """Import the function, if the program is one, and then start a keeper for each episode."""
    _go_on_under_a_keeper(control)
    with control.makefile("rb") as settings:
        function_name = pickle.load(settings)
    try:
        function = _import_function(function_name) if function_name else None
    except InputError as error:
        control.sendall(pickle.dumps(str(error)))
        return
    control.sendall(pickle.dumps(None))

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the keepers.
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, bufsize=1, maxfds=3)
        if not descriptors:
            return
        with open(descriptors[0], "rb", closefd=False) as channel:
            job = pickle.load(channel)
        _preload(job["preload"], function_name)
        gc.freeze()  # Or a fork's first collection would copy every page.
        if os.fork() == 0:
            control.close()
            _keep(function, job, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _go_on_under_a_keeper(control: socket.socket) -> None:
    """Return in a fork. This process waits for the collector's end, and then kills all below it."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The fork's orphans become our children.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])  # `start_child` has it sent then.
    if os.fork() == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
        return
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux then reaps the orphans.
    signal.sigwait([signal.SIGIO])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _kill_descendants()
    os._exit(0)


def _import_function(name: str) -> Function:
    function = import_callable(name, "env.kwargs.function")
    signature = inspect.signature(function)
    try:
        signature.bind(None, None)
    except TypeError:
        raise InputError(
            f"env.kwargs.function is {name}, which takes {signature}; it must take (problem, llm)"
        ) from None
    return function


def _preload(modules: Iterable[str], function_name: str | None) -> None:
    """Import what earlier episodes had to import by themselves, so that later ones need not.

    That is only done for further parts of libraries that are loaded, and for OpenAI's client. Other
    modules may keep the key that they find when they are imported.
    """
    own_package = re.split("[.:]", function_name or "")[0]
    for name in modules:
        package = name.partition(".")[0]
        is_harmless = package in _CLIENT_PACKAGES or package in sys.stdlib_module_names
        if is_harmless or (package in sys.modules and package != own_package):
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _keep(function: Function | None, job: Job, channel: int, answer: int, log: int) -> NoReturn:
    """Run the program, and write its process id and then its exit status to `channel`.

    The program is killed as soon as the collector closes the channel, or ends.
    """
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The program's orphans become our children.
        program = os.fork()
        if program == 0:
            os.close(channel)
            _become_program(function, job, answer, log)
        with contextlib.suppress(OSError):  # The program does it too, and may have been first.
            os.setpgid(program, program)

        def kill_when_closed() -> None:
            with contextlib.suppress(OSError):
                os.write(channel, f"{program}\n".encode())
                os.read(channel, 1)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program, signal.SIGKILL)
                os.kill(program, signal.SIGKILL)

        threading.Thread(target=kill_when_closed, daemon=True).start()
        _, status = os.waitpid(program, 0)
        _kill_descendants()
        os.write(channel, f"status {os.waitstatus_to_exitcode(status)}\n".encode())
    finally:
        os._exit(0)


def _kill_descendants() -> None:
    """Kill all processes below this one, also in other process groups and sessions."""
    with contextlib.suppress(ChildProcessError):  # Raised once no child is left.
        os.waitpid(-1, os.WNOHANG)  # Usually none is, and the slow search is not needed.
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            os.wait()


def _become_program(function: Function | None, job: Job, answer: int, log: int) -> NoReturn:
    """Turn this process into the program. Its answer goes to `answer`, and all else to `log`."""
    status = 1
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(log, 2)
        os.dup2(log if function else answer, 1)
        os.set_inheritable(answer, False)
        os.set_inheritable(log, False)
        os.environ.update(job["variables"])
        if function is None:
            _run_command(job["command"], job["problem"])
        else:
            _call_function(function, job, answer)
            status = 0
    except SystemExit as ending:
        print(f"The function called exit({ending.code!r}). It must return.", file=sys.stderr)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _run_command(command: list[str], problem: dict[str, Any]) -> None:
    """Replace this process with `command`. Returns only if that cannot be started."""
    with os.fdopen(os.memfd_create("problem"), "w+", encoding="utf-8") as standard_input:
        print(json.dumps(problem, default=str, ensure_ascii=False), file=standard_input)
        standard_input.seek(0)
        os.dup2(standard_input.fileno(), 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}", file=sys.stderr)


def _call_function(function: Function, job: Job, answer: int) -> None:
    """Write the function's result to `answer`, with the libraries that it had to import."""
    random.seed(job["seed"])
    if "numpy" in sys.modules:  # Or all forks would draw the same numbers.
        sys.modules["numpy"].random.seed(job["seed"] % 2**32)
    llm = SimpleNamespace(
        base_url=os.environ["OPENAI_BASE_URL"],
        api_key=os.environ["OPENAI_API_KEY"],
        model=os.environ["OPENAI_MODEL"],
    )
    loaded_before = set(sys.modules)
    result = function(job["problem"], llm)
    if inspect.isawaitable(result):
        result = asyncio.run(_awaited(result))

    libraries = []
    for name, module in list(sys.modules.items()):
        if name not in loaded_before and _is_library(name, module):
            libraries.append(name)
    with open(answer, "wb") as pipe:
        pipe.write(cloudpickle.dumps((result, libraries)))


def _is_library(name: str, module: object) -> bool:
    """Whether a module is Python's or is installed."""
    is_installed = "-packages/" in str(getattr(module, "__file__", ""))
    return is_installed or name.partition(".")[0] in sys.stdlib_module_names


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
