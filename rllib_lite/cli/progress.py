"""Showing the progress of training: a live bar on a terminal, and plain lines anywhere else.

The displays are logging handlers. The log record that ends an iteration carries its `metrics`, and
a record marked as `news` says that something began or ended.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from rllib_lite.cli.terminal import Terminal
from rllib_lite.reports.pace import Pace
from rllib_lite.storage.places import Place

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run

# The least time between two lines of progress.
_ONE_RUN_LINE_SECONDS = 2.0
_MANY_RUNS_LINE_SECONDS = 10.0


class _OneRunDisplay(logging.Handler):
    """The progress of a run of `total` iterations, of which `done` were finished earlier."""

    def __init__(self, out: Terminal, total: int, done: int) -> None:
        super().__init__()
        self._out = out
        self._total = total
        self._pace = Pace(total)
        self._last_line_time = -math.inf
        self.bar = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=out.console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not out.console.is_terminal,
        )
        self._task = self.bar.add_task("starting", total=total, completed=done)

    def emit(self, record: logging.LogRecord) -> None:
        """Update the bar, or print a line if there is no bar and one is due."""
        if getattr(record, "news", False):
            self.bar.update(self._task, description=record.getMessage())
            if self.bar.disable:
                self._out.say(record.getMessage())
        metrics = getattr(record, "metrics", None)
        if not metrics:
            return
        iteration = metrics["iteration"]
        text = self._pace.describe(metrics)
        self.bar.update(self._task, completed=iteration, description=text)
        if metrics["eval_return"] is not None:
            text += f"  evaluation {metrics['eval_return']:.4g}"
        is_due = time.monotonic() - self._last_line_time >= _ONE_RUN_LINE_SECONDS
        if self.bar.disable and (is_due or iteration == self._total):
            self._out.say(f"iteration {text}")
            self._last_line_time = time.monotonic()


@contextlib.contextmanager
def showing_progress(out: Terminal, run: "Run", root: Place) -> Iterator[None]:
    """Show the progress of `run` during the block. `root` is the folder to name as its own."""
    if run.iteration:
        out.say(f"Continuing {run.config.name} after iteration {run.iteration} in {root}")
    else:
        out.say(f"Training {run.config.name} in {root}")
    display = _OneRunDisplay(out, run.config.iterations, run.iteration)
    live_bar = contextlib.nullcontext() if display.bar.disable else display.bar
    with _listening(display), live_bar:
        yield


class _ManyRunsDisplay(logging.Handler):
    """Prints what begins or ends, and now and then where a run stands."""

    def __init__(self, out: Terminal) -> None:
        super().__init__()
        self._out = out
        self._last_line_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        """Print news at once, and an iteration's return if nothing was printed for a while."""
        metrics = getattr(record, "metrics", {})
        is_due = time.monotonic() - self._last_line_time >= _MANY_RUNS_LINE_SECONDS
        if getattr(record, "news", False):
            self._out.say(f"{time.strftime('%H:%M:%S')}  {record.getMessage()}")
        elif metrics.get("episodes") and is_due:
            line = f"  iteration {metrics['iteration']}  return {metrics['episode_return']:.4g}"
            self._out.say(f"{line}  in {getattr(record, 'run', '')}")
        else:
            return
        self._last_line_time = time.monotonic()


def showing_runs(out: Terminal) -> contextlib.AbstractContextManager[None]:
    """Print lines of progress during the block, for a command that may train many runs."""
    return _listening(_ManyRunsDisplay(out))


@contextlib.contextmanager
def _listening(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("rllib_lite")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
