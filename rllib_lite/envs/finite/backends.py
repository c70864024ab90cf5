"""Where the environments of a `FiniteVectorEnv` run: in this process, or each in a subprocess.

Gymnasium's `AsyncVectorEnv` does not serve here. It steps every environment, does not say which
process died, and waits for ever on a pipe that a dead environment's own children hold open.
"""

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from gymnasium.vector.utils import CloudpickleWrapper

from rllib_lite.envs.factory import env_error
from rllib_lite.envs.finite.members import EnvRunner
from rllib_lite.errors import EnvError

Calls = Mapping[int, Sequence[Any]]
"""The arguments for each environment that is to be called, by its index."""
_POLL_SECONDS = 0.2
"""How long to wait for a reply before checking that the subprocesses are still alive."""
_CLOSE_SECONDS = 3.0
"""How long all subprocesses together get to close their environments before they are killed."""


class Inline:
    """Runs the environments one after another, in the caller's process."""

    def __init__(self, runners: Sequence[EnvRunner]) -> None:
        self._runners = runners

    def call(self, command: str, calls: Calls) -> dict[int, Any]:
        """Run the `EnvRunner` method named `command`, and return the replies by index."""
        return {index: self._runners[index].run(command, *args) for index, args in calls.items()}

    def close(self) -> None:
        """Close every environment, even if closing one of them raises."""
        with contextlib.ExitStack() as stack:
            for runner in self._runners:
                stack.callback(runner.close)


class Subprocesses:
    """Runs each environment in a subprocess, started with the multiprocessing `context`."""

    def __init__(self, runners: Sequence[EnvRunner], context: Any) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for runner in runners:
                parent_end, child_end = context.Pipe()
                runner.env_fn = CloudpickleWrapper(runner.env_fn)
                process = context.Process(
                    target=_serve, args=(runner, child_end, parent_end), daemon=True
                )
                with child_end:
                    process.start()
                self._pipes.append(parent_end)
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    def call(self, command: str, calls: Calls) -> dict[int, Any]:
        """Run the `EnvRunner` method named `command` in parallel. Returns the replies by index."""
        for index, args in calls.items():
            with contextlib.suppress(ConnectionError):  # The wait below reports a dead process.
                self._pipes[index].send((command, args))
        replies: dict[int, Any] = {}
        pending = {self._pipes[index]: index for index in calls}
        while pending:
            ready: list[Any] = wait(pending, _POLL_SECONDS)
            for pipe in ready:
                index = pending.pop(pipe)
                replies[index] = self._receive(index)
            if not ready:
                for index in pending.values():
                    if not self._processes[index].is_alive():
                        raise self._death_error(index)
        return {index: replies[index] for index in calls}

    def close(self) -> None:
        """Ask every subprocess to end, and kill those that have not after a few seconds."""
        for pipe in self._pipes:
            with pipe, contextlib.suppress(OSError):
                pipe.send(("close", ()))
        deadline = time.monotonic() + _CLOSE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self._pipes = []
        self._processes = []

    def _receive(self, index: int) -> Any:
        try:
            reply = self._pipes[index].recv()
        except (EOFError, OSError):
            raise self._death_error(index) from None
        if isinstance(reply, EnvError):
            raise reply
        return reply

    def _death_error(self, index: int) -> EnvError:
        process = self._processes[index]
        process.join(1)
        code = process.exitcode or 0
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return EnvError(f"environment {index} died: its process {process.pid} ended with {cause}")


def _serve(runner: EnvRunner, pipe: Connection, parent_end: Connection) -> None:
    """The main loop of a subprocess: answer commands until told to close."""
    parent_end.close()  # So that the parent's death ends the loop.
    # The parent still ends us at its exit, and a DataLoader may now have workers of its own.
    multiprocessing.current_process().daemon = False
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt), contextlib.closing(runner):
        while True:
            command, args = pipe.recv()
            if command == "close":
                break
            try:
                pipe.send(runner.run(command, *args))
            except EnvError as error:
                pipe.send(EnvError(str(error)))
            except Exception as error:
                pipe.send(env_error("sending its result", error, f"environment {runner.index}"))
