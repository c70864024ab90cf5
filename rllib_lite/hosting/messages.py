"""Showing the package's warnings and errors in a flow run's log in the Prefect UI.

Our messages name command-line flags. For a flow run that was started from a form, they are
reworded to name the form's fields.
"""

import contextlib
import copy
import logging
import re
from collections.abc import Callable, Iterator

from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler

from rllib_lite.errors.redaction import redacted
from rllib_lite.storage.places import runs_folder

_FIELDS = {
    "a --run-dir inside": "`serve` a runs folder inside",
    " (--no-from-champion)": "",
    "--run-dir": "`name`",
    "--tune-dir": "`name`",
    "--space": "`space`",
    "--from": "`from_run`",
    "--encoding": "`encoding`",
}
"""What a message says of the command line, and what it says instead to the user of a form."""


def in_a_forms_words(message: str) -> str:
    """Reword `message` for a form: "--from runs/first" becomes "`from_run` first".

    A path after a flag loses the runs folder, since a field takes a name inside that folder.
    """

    def reword(match: re.Match[str]) -> str:
        flag, folder_prefix = match.groups()
        return f"{_FIELDS[flag]} " if folder_prefix else _FIELDS[flag]

    flags = "|".join(re.escape(flag) for flag in _FIELDS)
    folders = (runs_folder().absolute(), runs_folder())
    folder_prefixes = "|".join(re.escape(f" {folder}/") for folder in folders)
    return re.sub(rf"({flags})(?![\w-])({folder_prefixes})?", reword, message)


def how_to_continue(flow_run: FlowRun) -> str:
    """A sentence on how to go on with the work of `flow_run`, after it has been cut short."""
    if flow_run.deployment_id:
        return "Retry continues it."
    if flow_run.parent_task_run_id:
        return "To continue it, start the flow run that it belongs to again."
    return "The same command, or the same call, continues it."


class _WarningsHandler(APILogHandler):
    """Sends warnings to the Prefect server, reworded and with secrets masked.

    A record that is marked as `progress` is sent too.
    """

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self.addFilter(
            lambda record: record.levelno >= logging.WARNING or hasattr(record, "progress")
        )
        self._reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        """Send `record`, unless it comes from outside any flow run, as in a storage's thread."""
        if not (FlowRunContext.get() or TaskRunContext.get()):
            return
        reworded = copy.copy(record)  # Other handlers get the same record.
        reworded.msg = redacted(self._reword(record.getMessage()))
        reworded.args = None
        super().emit(reworded)


@contextlib.contextmanager
def warnings_shown(reword: Callable[[str], str] = str) -> Iterator[None]:
    """Copy the package's warnings, through `reword`, to the log of the current flow run.

    If such blocks are nested, only the outermost has an effect.
    """
    logger = logging.getLogger("rllib_lite")
    handler = _WarningsHandler(reword)
    if not any(isinstance(other, _WarningsHandler) for other in logger.handlers):
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _KeepingHandler(logging.Handler):
    """Appends warnings to a list."""

    def __init__(self, records: list[logging.LogRecord]) -> None:
        super().__init__(logging.WARNING)
        self._records = records

    def emit(self, record: logging.LogRecord) -> None:
        """Keep `record`."""
        self._records.append(record)


@contextlib.contextmanager
def warnings_kept(records: list[logging.LogRecord]) -> Iterator[None]:
    """Also append the package's warnings to `records`, for a flow run that does not exist yet."""
    logger = logging.getLogger("rllib_lite")
    handler = _KeepingHandler(records)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def show_warnings(records: list[logging.LogRecord]) -> None:
    """Copy `records` to the log of the current flow run, with the times at which they were made."""
    handler = _WarningsHandler(str)
    for record in records:
        handler.handle(record)
