"""Sending each iteration's metrics somewhere besides metrics.jsonl.

The config's `loggers` names them: tensorboard, mlflow, wandb, or the import string of a user's
`Logger`. A logger that fails never fails the run.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rllib_lite.base.import_strings import import_callable, require_extra
from rllib_lite.errors import FAILURES
from rllib_lite.errors.redaction import redacted
from rllib_lite.loggers.base import Attempt, Line, Logger, numbers_of
from rllib_lite.loggers.mlflow import MLflow
from rllib_lite.loggers.tensorboard import TensorBoard
from rllib_lite.loggers.wandb import WeightsAndBiases

__all__ = ["Logger"]
_log = logging.getLogger(__name__)
_BUILT_IN: dict[str, Callable[[Attempt], Logger]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
}


def _logger_factory(name: str) -> Callable[[Attempt], Logger]:
    if name in _BUILT_IN:
        require_extra(name, name)
        return _BUILT_IN[name]
    user_factory = import_callable(name, "loggers")
    return lambda attempt: user_factory(attempt.run_dir)


class Loggers:
    """The loggers that a config names. A logger that raises is dropped with a warning."""

    def __init__(self, names: Sequence[str]) -> None:
        self._factories = {name: _logger_factory(name) for name in names}
        self._open: dict[str, Logger] = {}
        self.are_open = False

    @contextlib.contextmanager
    def opened(
        self, run_dir: Path, config: Mapping[str, Any], earlier: Callable[[], Iterable[Line]]
    ) -> Iterator[None]:
        """Create the loggers, and close them on exit. The arguments are those of an `Attempt`."""
        for name, factory in self._factories.items():
            with self._dropping_on_failure(name):
                self._open[name] = factory(Attempt(run_dir, config, earlier))
        self.are_open = True
        try:
            yield
        finally:
            self.are_open = False
            for name, logger in list(self._open.items()):
                with self._dropping_on_failure(name):
                    logger.close()
            self._open.clear()

    def log(self, line: Line) -> None:
        """Send one iteration's metrics to every open logger."""
        for name, logger in list(self._open.items()):
            with self._dropping_on_failure(name):
                metrics, step = numbers_of(line)
                logger.log(metrics, step)

    @contextlib.contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            cause = redacted(repr(error))
            _log.warning("The logger %s failed, and the run goes on without it: %s", name, cause)
            with contextlib.suppress(Exception):
                self._open.pop(name).close()
