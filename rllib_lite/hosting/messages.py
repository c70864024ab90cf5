"""Our warnings and errors in a flow run's log, where a form has fields in place of flags."""

import contextlib
import copy
import logging
import re
from collections.abc import Callable, Iterator

from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler

from rllib_lite.errors.redaction import redacted
from rllib_lite.pipeline.folders import runs_folder

_FIELDS = {
    "a --run-dir inside": "`serve` a runs folder inside",
    " (--no-from-champion)": "",
    "--run-dir": "`name`",
    "--from": "`from_run`",
    "--encoding": "`encoding`",
}


def in_a_forms_words(message: str) -> str:
    """With fields for flags, and a path after a flag as that field takes it."""
    flags = "|".join(map(re.escape, _FIELDS))
    folder = "|".join(re.escape(f" {path}/") for path in (runs_folder().absolute(), runs_folder()))
    return re.sub(
        rf"({flags})(?![\w-])({folder})?",
        lambda found: _FIELDS[found[1]] + " " * bool(found[2]),
        message,
    )


class _Warnings(APILogHandler):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        if not (FlowRunContext.get() or TaskRunContext.get()):  # A thread of the storage's.
            return
        own = copy.copy(record)
        own.msg, own.args = redacted(self._reword(record.getMessage())), None
        super().emit(own)


@contextlib.contextmanager
def warnings_shown(reword: Callable[[str], str] = str) -> Iterator[None]:
    """In the log of whichever flow run is current. Inside another such block, that one decides."""
    logger, handler = logging.getLogger("rllib_lite"), _Warnings(reword)
    if not any(isinstance(other, _Warnings) for other in logger.handlers):
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
