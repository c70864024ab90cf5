"""What every command shares: clean output, signals, errors and the exit status."""

import contextlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO, TypeVar

import typer
from rich.console import Console

from rllib_lite.errors import Error, InputError, harmless
from rllib_lite.errors.redaction import redacted
from rllib_lite.hosting.embedded_server import EmbeddedServer
from rllib_lite.workers.memory import loading

Facts = TypeVar("Facts", bound=Mapping[str, Any])
_STOP_SECONDS = 9


class Terminal(logging.Handler):
    """Results go to standard output; progress, warnings and errors to standard error."""

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        super().__init__(logging.WARNING)
        self._stdout, self._as_json = stdout, as_json
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.on_failure: Callable[[], Mapping[str, Any]] = dict
        """More facts for the JSON object of a command that fails."""
        self.on_interrupt = ""

    def print(self, text: str) -> None:
        print(harmless(text), file=self._stdout, flush=True)

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(harmless(redacted(text)), style=style, soft_wrap=True)

    def waiting(self, text: str) -> contextlib.AbstractContextManager[object]:
        """A spinner, on a terminal."""
        return self.console.status(text) if self.console.is_terminal else contextlib.nullcontext()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(f"warning: {record.getMessage()}", "yellow")

    def result(self, facts: Facts, as_text: Callable[[Facts], str]) -> None:
        self.print(json.dumps(facts) if self._as_json else as_text(facts))

    def fail(self, message: str, code: int) -> typer.Exit:
        self.say(message, "red")
        if self._as_json:
            self.print(json.dumps({**self.on_failure(), "error": message.removeprefix("error: ")}))
        return typer.Exit(code)


@contextlib.contextmanager
def terminal(as_json: bool) -> Iterator[Terminal]:
    # Prefect's console handler only; its logs still reach the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_INTERNAL_LOGGING_LEVEL", "CRITICAL")
    logger = logging.getLogger("rllib_lite")
    with _own_stdout() as stdout, _stopping_on_signals() as signals:
        out = Terminal(stdout, as_json)
        logger.addHandler(out)
        logger.propagate = False
        try:
            yield out
        except BaseException as error:
            if signals or isinstance(error, KeyboardInterrupt):
                code = 128 + signals[0] if signals else 1
                raise out.fail(f"Interrupted. {out.on_interrupt}".strip(), code) from None
            # Prefect may have failed in turn, while recording our error.
            cause: BaseException | None = error
            while cause and not isinstance(cause, Error):
                cause = cause.__context__
            if cause is None:
                raise
            raise out.fail(f"error: {cause}", 2 if isinstance(cause, InputError) else 1) from None
        finally:
            logger.removeHandler(out)
            logger.propagate = True


@contextlib.contextmanager
def running_flow(
    launched: EmbeddedServer | None, meanwhile: Callable[[], object] | None = None
) -> Iterator[None]:
    """Have a server. A flow that is cancelled in Prefect ends the command as Ctrl-C does."""
    with loading():
        from prefect.exceptions import CancelledRun

        from rllib_lite.hosting.server import any_server

    try:
        with any_server(launched, meanwhile):
            yield
    except CancelledRun:
        raise KeyboardInterrupt from None


@contextlib.contextmanager
def _own_stdout() -> Iterator[TextIO]:
    """Send whatever else is printed, by an environment or a C library, to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", errors="replace") as stdout:
        # Not undone: what a library prints at exit does not belong in the result either.
        os.dup2(2, 1)
        yield stdout


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[list[int]]:
    """SIGINT and SIGTERM unwind the command, and end it by force if that takes too long."""
    received: list[int] = []
    stopping = (signal.SIGINT, signal.SIGTERM)
    reader, writer = os.pipe()

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def enforce() -> None:
        while (number := os.read(reader, 1)[0]) not in stopping:
            pass
        time.sleep(_STOP_SECONDS)
        os._exit(128 + number)  # Ray and the embedded server end by themselves after that.

    for number in stopping:
        signal.signal(number, stop)
    # Not through `stop`: in a flow, Prefect takes SIGTERM first, and waits for an absent server.
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=enforce, daemon=True).start()
    yield received
