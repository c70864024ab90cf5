"""A live bar on a terminal, and plain lines anywhere else."""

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

_LINE_SECONDS = 2.0


class _Display(logging.Handler):
    """Listens for the log record that ends each iteration."""

    def __init__(self, out: Terminal, total: int, done: int) -> None:
        super().__init__()
        self._out, self._total = out, total
        self._pace = Pace(total)
        self._last_line = -math.inf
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
        self._task = self.bar.add_task("starting Prefect and Ray", total=total, completed=done)

    def emit(self, record: logging.LogRecord) -> None:
        if not (metrics := getattr(record, "metrics", None)):
            return
        iteration, text = metrics["iteration"], self._pace.describe(metrics)
        self.bar.update(self._task, completed=iteration, description=text)
        if metrics["eval_return"] is not None:
            text += f"  evaluation {metrics['eval_return']:.4g}"
        due = time.monotonic() - self._last_line >= _LINE_SECONDS or iteration == self._total
        if self.bar.disable and due:
            self._out.say(f"iteration {text}")
            self._last_line = time.monotonic()


@contextlib.contextmanager
def showing_progress(out: Terminal, run: "Run", root: Place) -> Iterator[None]:
    config, done = run.config, run.iteration
    doing = (
        f"Continuing {config.name} after iteration {done}" if done else f"Training {config.name}"
    )
    out.say(f"{doing} in {root}")
    display = _Display(out, config.iterations, done)
    with _listening(display), contextlib.nullcontext() if display.bar.disable else display.bar:
        yield


class _Lines(logging.Handler):
    """For many runs in a row: what begins or ends, and now and then where a run stands."""

    def __init__(self, out: Terminal) -> None:
        super().__init__()
        self._out, self._last_line = out, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        metrics = getattr(record, "metrics", {})
        if getattr(record, "news", False):
            self._out.say(f"{time.strftime('%H:%M:%S')}  {record.getMessage()}")
        elif metrics.get("episodes") and time.monotonic() - self._last_line >= 5 * _LINE_SECONDS:
            line = "  iteration {iteration}  return {episode_return:.4g}".format(**metrics)
            self._out.say(f"{line}  in {getattr(record, 'run', '')}")
        else:
            return
        self._last_line = time.monotonic()


def showing_runs(out: Terminal) -> contextlib.AbstractContextManager[None]:
    return _listening(_Lines(out))


@contextlib.contextmanager
def _listening(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("rllib_lite")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
