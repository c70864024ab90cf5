"""Where the members of a `FiniteVectorEnv` live: in this process, or each in its own.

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
from rllib_lite.envs.members import EnvRunner
from rllib_lite.errors import EnvError

Calls = Mapping[int, Sequence[Any]]
"""The arguments for each member that is to be called."""
_POLL_SECONDS, _CLOSE_SECONDS = 0.2, 3.0


class Inline:
    def __init__(self, members: Sequence[EnvRunner]) -> None:
        self._members = members

    def call(self, command: str, calls: Calls) -> dict[int, Any]:
        return {index: self._members[index].run(command, *args) for index, args in calls.items()}

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for member in self._members:
                stack.callback(member.close)


class Subprocesses:
    def __init__(self, members: Sequence[EnvRunner], context: Any) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for member in members:
                ours, theirs = context.Pipe()
                member.env_fn = CloudpickleWrapper(member.env_fn)
                process = context.Process(target=_serve, args=(member, theirs, ours), daemon=True)
                with theirs:
                    process.start()
                self._pipes.append(ours)
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    def call(self, command: str, calls: Calls) -> dict[int, Any]:
        for index, args in calls.items():
            with contextlib.suppress(ConnectionError):  # The wait below names it.
                self._pipes[index].send((command, args))
        replies: dict[int, Any] = {}
        while pending := {self._pipes[index]: index for index in calls if index not in replies}:
            ready: list[Any] = wait(pending, _POLL_SECONDS)
            for pipe in ready:
                replies[pending[pipe]] = self._receive(pending[pipe])
            for index in () if ready else pending.values():
                if not self._processes[index].is_alive():
                    raise self._death(index)
        return {index: replies[index] for index in calls}

    def close(self) -> None:
        for pipe in self._pipes:
            with pipe, contextlib.suppress(OSError):
                pipe.send(("close", ()))
        deadline = time.monotonic() + _CLOSE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        self._pipes, self._processes = [], []

    def _receive(self, index: int) -> Any:
        try:
            reply = self._pipes[index].recv()
        except (EOFError, OSError):
            raise self._death(index) from None
        if isinstance(reply, EnvError):
            raise reply
        return reply

    def _death(self, index: int) -> EnvError:
        process = self._processes[index]
        process.join(1)
        code = process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return EnvError(f"environment {index} died: its process {process.pid} ended with {how}")


def _serve(member: EnvRunner, pipe: Connection, other_end: Connection) -> None:
    other_end.close()  # So that the parent's death ends the loop.
    # The parent still ends us at its exit, and a DataLoader may now have workers of its own.
    multiprocessing.current_process().daemon = False
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt), contextlib.closing(member):
        while (message := pipe.recv())[0] != "close":
            try:
                pipe.send(member.run(message[0], *message[1]))
            except EnvError as error:
                pipe.send(EnvError(str(error)))
            except Exception as error:
                pipe.send(env_error("sending its result", error, f"environment {member.index}"))
