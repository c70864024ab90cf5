"""Sending each iteration's metrics somewhere besides metrics.jsonl."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from rllib_lite.errors import FAILURES
from rllib_lite.import_strings import import_callable, require_extra

__all__ = ["Logger"]
_log = logging.getLogger(__name__)


class Logger(Protocol):
    """Made from the run directory, by a callable that `loggers` names, each time a run starts."""

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """An iteration is on disk. `step` is the number of environment steps so far."""

    def close(self) -> None: ...


class TensorBoard:
    """Writes the records itself, since torch's writer would load torch into the flow's process."""

    def __init__(self, run_dir: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := run_dir / "tensorboard").mkdir(exist_ok=True)
        name = f"events.out.tfevents.{time.time_ns()}.rllib-lite"
        self._writer, self._event = RecordWriter((folder / name).open("wb")), Event
        self._write(file_version="brain.Event:2")
        self._start: object = SessionLog(status=SessionLog.START)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self._start:  # Has TensorBoard forget the later steps of a run that fell back.
            self._write(step=step, session_log=self._start)
            self._start = None
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


class Loggers:
    """Those that a config names. One that raises is dropped with a warning."""

    def __init__(self, names: Sequence[str]) -> None:
        if "tensorboard" in names:
            require_extra("tensorboard", "tensorboard")
        self._makers: dict[str, Callable[[Path], Logger]] = {
            name: TensorBoard if name == "tensorboard" else import_callable(name, "loggers")
            for name in names
        }
        self._open: dict[str, Logger] = {}

    @contextlib.contextmanager
    def opened(self, run_dir: Path) -> Iterator[None]:
        for name, make in self._makers.items():
            with self._sparing_the_run(name):
                self._open[name] = make(run_dir)
        try:
            yield
        finally:
            for name, logger in list(self._open.items()):
                with self._sparing_the_run(name):
                    logger.close()
            self._open.clear()

    def log(self, metrics: Mapping[str, float | None], step: int) -> None:
        for name, logger in list(self._open.items()):
            with self._sparing_the_run(name):
                logger.log({k: float(v) for k, v in metrics.items() if v is not None}, step)

    @contextlib.contextmanager
    def _sparing_the_run(self, name: str) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            _log.warning("The logger %s failed, and the run goes on without it: %r", name, error)
            with contextlib.suppress(Exception):
                self._open.pop(name).close()
