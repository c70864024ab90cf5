"""The TensorBoard logger, which writes event files to tensorboard/ in the run directory."""

import time
from collections.abc import Mapping

from rllib_lite.loggers.base import Attempt


class TensorBoard:
    """Writes the records itself, since torch's writer would load torch into the flow's process."""

    def __init__(self, attempt: Attempt) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = attempt.run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time_ns()}.rllib-lite"
        self._writer = RecordWriter(path.open("wb"))
        self._event_class = Event
        self._write(file_version="brain.Event:2")
        self._start_marker: object = SessionLog(status=SessionLog.START)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Write the metrics as scalars at `step`."""
        if self._start_marker:
            # The marker has TensorBoard forget later steps, if the run fell back to an earlier one.
            self._write(step=step, session_log=self._start_marker)
            self._start_marker = None
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()

    def _write(self, **fields: object) -> None:
        event = self._event_class(wall_time=time.time(), **fields)
        self._writer.write(event.SerializeToString())
        self._writer.flush()
