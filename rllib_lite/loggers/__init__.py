"""Sending each iteration's metrics somewhere besides metrics.jsonl."""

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


def _maker(name: str) -> Callable[[Attempt], Logger]:
    if name in _BUILT_IN:
        require_extra(name, name)
        return _BUILT_IN[name]
    own = import_callable(name, "loggers")
    return lambda attempt: own(attempt.run_dir)


class Loggers:
    """Those that a config names. One that raises is dropped with a warning."""

    def __init__(self, names: Sequence[str]) -> None:
        self._makers = {name: _maker(name) for name in names}
        self._open: dict[str, Logger] = {}

    @contextlib.contextmanager
    def opened(
        self, run_dir: Path, config: Mapping[str, Any], earlier: Callable[[], Iterable[Line]]
    ) -> Iterator[None]:
        for name, make in self._makers.items():
            with self._sparing_the_run(name):
                self._open[name] = make(Attempt(run_dir, config, earlier))
        try:
            yield
        finally:
            for name, logger in list(self._open.items()):
                with self._sparing_the_run(name):
                    logger.close()
            self._open.clear()

    def log(self, line: Line) -> None:
        for name, logger in list(self._open.items()):
            with self._sparing_the_run(name):
                logger.log(*numbers_of(line))

    @contextlib.contextmanager
    def _sparing_the_run(self, name: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            cause = redacted(repr(error))
            _log.warning("The logger %s failed, and the run goes on without it: %s", name, cause)
            with contextlib.suppress(Exception):
                self._open.pop(name).close()
