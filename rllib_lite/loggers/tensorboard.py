"""Event files for TensorBoard."""

import time
from collections.abc import Mapping

from rllib_lite.loggers.base import Attempt


class TensorBoard:
    """Writes the records itself, since torch's writer would load torch into the flow's process."""

    def __init__(self, attempt: Attempt) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := attempt.run_dir / "tensorboard").mkdir(exist_ok=True)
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
