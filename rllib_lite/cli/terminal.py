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
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import typer
from rich.console import Console

from rllib_lite.base.interrupts import MAIN_THREAD
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.errors import Error, InputError, harmless
from rllib_lite.errors.redaction import redacted
from rllib_lite.hosting.embedded_server import EmbeddedServer
from rllib_lite.workers.memory import loading

if TYPE_CHECKING:
    from rllib_lite.hosting.server import Meanwhile

ResultT = TypeVar("ResultT", bound=Mapping[str, Any])
_STOP_SECONDS = 8.5
"""How long a command has to unwind after a signal, before it is ended by force."""
_LAST_WORDS_SECONDS = 0.7
"""How long it then has to say so. Its JSON is read from the run, which may be out of reach."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGNAL_STATUS_BASE = 128
"""By the shells' convention, a process that signal N ends has the exit status 128 + N."""


class Terminal(logging.Handler):
    """A command's output. As a logging handler, it also prints the package's warnings.

    Results go to standard output, and progress, warnings and errors to standard error.
    """

    def __init__(self, stdout: TextIO, as_json: bool) -> None:
        super().__init__(logging.WARNING)
        self._stdout = stdout
        self._as_json = as_json
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.on_failure: Callable[[], Mapping[str, Any]] = dict
        """Returns more fields for the JSON object of a command that fails."""
        self.on_interrupt = ""
        """Advice that is printed if the command is interrupted."""
        self._has_ended = False

    def print(self, text: str) -> None:
        """Write to standard output, with control characters spelled out."""
        print(harmless(text), file=self._stdout, flush=True)

    def say(self, text: str, style: str | None = None) -> None:
        """Write to standard error, with secrets masked. `style` is Rich's, such as "red"."""
        self.console.print(harmless(redacted(text)), style=style, soft_wrap=True)

    def waiting(self, text: str) -> contextlib.AbstractContextManager[object]:
        """Show a spinner with `text` during the block, if standard error is a terminal."""
        return self.console.status(text) if self.console.is_terminal else contextlib.nullcontext()

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log record as a warning."""
        self.say(f"warning: {record.getMessage()}", "yellow")

    def result(self, result: ResultT, as_text: Callable[[ResultT], str]) -> None:
        """Print the command's result: as JSON under --json, and otherwise through `as_text`."""
        self._has_ended = True
        self.print(json.dumps(result) if self._as_json else as_text(result))

    def fail(self, message: str, code: int) -> typer.Exit:
        """Print `message`, and return the exception that ends the command with status `code`."""
        self._has_ended = True
        self.say(message, "red")
        if self._as_json:
            self.print(json.dumps({**self.on_failure(), "error": message.removeprefix("error: ")}))
        return typer.Exit(code)

    @property
    def interrupted(self) -> str:
        """The message of a command that has been interrupted."""
        return f"Interrupted. {self.on_interrupt}".strip()

    def say_last_words(self) -> None:
        """Report the interruption of a command that is about to be ended by force."""
        if self._has_ended:
            return
        self.say(self.interrupted, "red")
        if self._as_json:
            fields = dict(self.on_failure())
            if fields.get("status") == "running":  # Only for as long as this process lives.
                fields["status"] = "interrupted"
            self.print(json.dumps(fields | {"error": self.interrupted}))


@contextlib.contextmanager
def terminal(as_json: bool) -> Iterator[Terminal]:
    """Wrap the body of a command, turning our errors and signals into a message and an exit status.

    The status is 2 for an InputError and 1 for any other of our errors. An exception that is not
    ours keeps its traceback.
    """
    # This silences Prefect's console handler only; its logs still reach the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_INTERNAL_LOGGING_LEVEL", "CRITICAL")
    logger = logging.getLogger("rllib_lite")
    with contextlib.ExitStack() as stack:
        out = Terminal(stack.enter_context(_own_stdout()), as_json)
        signals = stack.enter_context(_stopping_on_signals(out.say_last_words))
        logger.addHandler(out)
        logger.propagate = False
        try:
            with MAIN_THREAD.interruptible(KeyboardInterrupt):
                yield out
        except BaseException as error:
            if signals or isinstance(error, KeyboardInterrupt):
                code = _SIGNAL_STATUS_BASE + signals[0] if signals else 1
                raise out.fail(out.interrupted, code) from None
            cause = _our_error_behind(error)
            if cause is None:
                raise
            code = 2 if isinstance(cause, InputError) else 1
            raise out.fail(f"error: {cause}", code) from None
        finally:
            logger.removeHandler(out)
            logger.propagate = True


def _our_error_behind(error: BaseException) -> Error | None:
    """`error` if it is ours, or else the error of ours during whose handling it was raised.

    Prefect may fail in turn while it records our error.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Error):
            return cause
        cause = cause.__context__
    return None


@contextlib.contextmanager
def running_flow(
    launched: EmbeddedServer | None, meanwhile: "Meanwhile | None" = None
) -> Iterator[None]:
    """Provide a Prefect server for the block. Cancelling the flow ends the command as Ctrl-C does.

    Args:
        launched: The server that `launched_early` has launched, if any.
        meanwhile: Work to do while an embedded server is starting.
    """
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
    """Yield the real standard output, and send all other printing to standard error.

    That includes what an environment or a C library prints.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", errors="replace") as stdout:
        # Not undone: what a library prints at exit does not belong in the result either.
        os.dup2(2, 1)
        yield stdout


@contextlib.contextmanager
def _stopping_on_signals(say_last_words: Callable[[], None]) -> Iterator[list[int]]:
    """Make SIGINT and SIGTERM unwind the command, and end it by force if that takes too long.

    Yields a list to which the number of each such signal is added.
    """
    received: list[int] = []
    reader, writer = os.pipe()

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def exit_after_deadline() -> None:
        while True:
            number = os.read(reader, 1)[0]
            if number in _STOP_SIGNALS:
                break
        received.append(number)  # Prefect may have taken it, and not passed it on.
        time.sleep(_STOP_SECONDS)
        speaker = threading.Thread(target=say_last_words, daemon=True)
        speaker.start()
        speaker.join(_LAST_WORDS_SECONDS)
        EMBEDDED.kill()  # Left to themselves, Ray's agents would stay for up to a minute.
        # The worker process and the embedded server end by themselves after this.
        os._exit(_SIGNAL_STATUS_BASE + number)

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)
    # The deadline cannot start in `interrupt`: in a flow, Prefect takes SIGTERM first, and may wait
    # for an absent server. Python writes each signal's number to the wakeup pipe, whoever takes it.
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A signal to a forked child must not start this process's deadline.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=exit_after_deadline, daemon=True).start()
    yield received
