"""The collector's view of one running program: its output, its end, and how to kill it."""

import contextlib
import os
import pickle
import selectors
import signal
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

from rllib_lite.errors import FAILURES, EnvError
from rllib_lite.errors.redaction import redacted

MOST_ANSWER_BYTES = 8 * 2**20
_LOG_BYTES_KEPT = 16 * 2**10
_LONGEST_SECRET = 4096
_LOG_LINES_IN_ERRORS = 20
_READ_BYTES = 2**16


@dataclass
class Ending:
    """How a program has ended."""

    log: str
    """The end of its standard error, with what a function has printed."""
    failure: str | None = None
    """What went wrong, such as "ended with exit status 1". None if it gave an answer."""
    answer: Any = None
    libraries: list[str] = field(default_factory=list)
    """The installed modules that a function imported while it ran."""

    @property
    def log_excerpt(self) -> str:
        """The last lines of the log, to end a sentence about the program. Empty if it has none."""
        lines = self.log.splitlines()[-_LOG_LINES_IN_ERRORS:]
        return ". Its standard error ends:\n" + "\n".join(lines) if lines else ""


class ProgramProcess:
    """Reads a program's output in a thread, until the program and all that it started have ended.

    Args:
        channel: The socket to the program's keeper, which `launcher_main.py` describes.
        answer: The pipe with a command's standard output, or a function's pickled result.
        log: The pipe with its standard error.
        is_function: Whether the program is a function.
    """

    def __init__(self, channel: socket.socket, answer: int, log: int, *, is_function: bool) -> None:
        self._channel = channel
        self._answer_pipe = answer
        self._log_pipe = log
        self._is_function = is_function
        self._report = bytearray()
        self._answer = bytearray()
        self._log = bytearray()
        self._is_log_cut = False
        self._reader = threading.Thread(target=self._read, name="program", daemon=True)
        self._reader.start()

    @property
    def group(self) -> int | None:
        """The id of the program's process group, once it has started."""
        ids = [line for line in bytes(self._report).split(b"\n")[:-1] if line.isdigit()]
        return int(ids[0]) if ids else None

    @property
    def has_ended(self) -> bool:
        """Whether no process of the program is left."""
        return not self._reader.is_alive()

    def kill(self) -> None:
        """Have the keeper kill the program and all that it has started. This does not wait."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def wait(self, seconds: float | None = None) -> None:
        """Wait until the program has ended, or for `seconds`."""
        self._reader.join(seconds)

    def ending(self) -> Ending:
        """How the program has ended. It raises if the program was never started."""
        self.wait()
        if not self._report:
            raise EnvError("the process that starts the programs was lost")
        log = self._log_text()
        _, has_status, status = self._report.decode().partition("status ")
        code = int(status.split()[0]) if has_status else -signal.SIGKILL
        if len(self._answer) > MOST_ANSWER_BYTES:
            return Ending(log, f"gave an answer of over {MOST_ANSWER_BYTES // 2**20} MiB")
        if code < 0:
            return Ending(log, f"ended with signal {-code} ({signal.strsignal(-code)})")
        if code and self._is_function:
            return Ending(log, "did not return")
        if code:
            return Ending(log, f"ended with exit status {code}")
        if not self._is_function:
            return Ending(log, answer=self._answer.decode(errors="replace").rstrip())
        try:
            answer, libraries = pickle.loads(self._answer)
        except FAILURES as error:
            return Ending(log, f"returned nothing that can be unpickled ({error!r:.200})")
        return Ending(log, answer=answer, libraries=libraries)

    def _log_text(self) -> str:
        text = self._log.decode(errors="replace")
        if self._is_log_cut:  # The first line may begin in the middle of a secret.
            first_line, _, _ = text[:_LONGEST_SECRET].partition("\n")
            text = "[cut off]\n" + text[len(first_line) + 1 :]
        return redacted(text.rstrip())

    def _read(self) -> None:
        channel = self._channel.fileno()
        buffers = {
            channel: self._report,
            self._answer_pipe: self._answer,
            self._log_pipe: self._log,
        }
        with selectors.PollSelector() as selector:
            for descriptor in buffers:
                selector.register(descriptor, selectors.EVENT_READ)
            # Once the keeper is gone, only what the pipes still hold is read.
            while True:
                timeout = None if channel in selector.get_map() else 0
                ready = selector.select(timeout)
                if not ready:
                    break
                for key, _ in ready:
                    data = _next_bytes(key.fd)
                    buffers[key.fd] += data
                    if not data:
                        selector.unregister(key.fd)
                self._keep_to_limits()
        self._channel.close()
        os.close(self._answer_pipe)
        os.close(self._log_pipe)

    def _keep_to_limits(self) -> None:
        if len(self._log) > _LOG_BYTES_KEPT:
            del self._log[:-_LOG_BYTES_KEPT]
            self._is_log_cut = True
        if len(self._answer) > MOST_ANSWER_BYTES:
            del self._answer[MOST_ANSWER_BYTES + 1 :]
            self.kill()


def _next_bytes(descriptor: int) -> bytes:
    """What can be read from `descriptor`. Empty at its end."""
    try:
        return os.read(descriptor, _READ_BYTES)
    except ConnectionError:
        return b""
