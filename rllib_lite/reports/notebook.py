"""Training in a notebook's cell: a line of progress, and then the curve and the verdict."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from html import escape
from typing import Any

from rllib_lite.pipeline.run import Run
from rllib_lite.reports import wording
from rllib_lite.reports.curve import draw_curve
from rllib_lite.reports.pace import Pace
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Metrics, Summary

_UPDATE_SECONDS = 0.5


@contextlib.contextmanager
def shown_in_notebook(run: Run) -> Iterator[None]:
    """Show the progress of `run` during the block, and its result afterwards.

    Does nothing unless this process is the kernel of a notebook.
    """
    if not _is_in_notebook():
        yield
        return
    line = _ProgressLine(run.requested.iterations)
    line.show(run.iteration, f"{run.config.name}: starting")
    run.listeners.append(line)
    with _without_prefects_lines():
        yield
    history = History(run.storage)
    summary = history.summary()
    line.show(run.iteration, f"{run.config.name}: {summary['status']}, in {summary['run_dir']}")
    _show_result(history, summary)


def _is_in_notebook() -> bool:
    if "IPython" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")  # IPython in a terminal has none.


def _show_result(history: History, summary: Summary) -> None:
    from IPython.display import Image, display

    if history.metrics():
        display(Image(draw_curve(history)))
    lines = wording.run_lines(summary)
    texts = [text for text in (lines["evaluation"], lines["verdict"], lines["diagnosis"]) if text]
    html = "".join(f"<p>{escape(text)}</p>" for text in texts)
    display({"text/plain": "\n".join(texts), "text/html": html}, raw=True)


@contextlib.contextmanager
def _without_prefects_lines() -> Iterator[None]:
    """Hide Prefect's log lines below warnings from the cell. The UI still gets them.

    Its two lines for each task would push the progress out of sight.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING or not record.name.startswith("prefect.")

    consoles = list(logging.getLogger().handlers)
    for console in consoles:
        console.addFilter(is_shown)
    try:
        yield
    finally:
        for console in consoles:
            console.removeFilter(is_shown)


class _ProgressLine:
    """One output of the cell, which is updated in place."""

    def __init__(self, iterations: int) -> None:
        self._iterations = iterations
        self._pace = Pace(iterations)
        self._output: Any = None
        self._due = 0.0

    def __call__(self, metrics: Metrics) -> None:
        """Take in an iteration's metrics, and update the line unless it was just updated."""
        text = self._pace.describe(metrics)
        if time.monotonic() >= self._due:
            self.show(int(metrics["iteration"] or 0), text)
            self._due = time.monotonic() + _UPDATE_SECONDS

    def show(self, done: int, text: str) -> None:
        """Show a bar at `done` iterations, followed by `text`."""
        from IPython.display import display

        bar = f'<progress value="{done}" max="{self._iterations}"></progress>'
        content = {"text/plain": text, "text/html": f"{bar} {escape(text)}"}
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = display(content, raw=True, display_id=True)
