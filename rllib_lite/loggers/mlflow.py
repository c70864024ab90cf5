"""The MLflow logger. A run directory has one MLflow run, however often it is resumed."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from queue import Empty, SimpleQueue
from typing import Any

from rllib_lite.loggers.base import Attempt

# How long `close` waits for the server: normally, and after an interrupt such as Ctrl-C.
_CLOSING_SECONDS = 60
_INTERRUPTED_SECONDS = 3
# MLflow's limits for one request.
_MOST_METRICS = 1000
_MOST_PARAMS = 100
# Longer names and parameter values are cut, so that MLflow accepts them.
_LONGEST_KEY = 250
_LONGEST_PARAM = 500

_Entry = tuple[Mapping[str, float], int]
"""The metrics of one iteration, and its step."""
_Message = _Entry | str
"""What the sending thread receives: entries, and last of all the run's final status."""


class MLflow:
    """Logs to MLflow from a thread, since its client waits minutes for a server that is down."""

    def __init__(self, attempt: Attempt) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        self._attempt = attempt
        self._queue: SimpleQueue[_Message] = SimpleQueue()
        self._earlier = list(attempt.missed(-1))
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._send_until_closed, daemon=True)
        self._thread.start()

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Queue the metrics, or raise the error that has stopped the sending thread."""
        if self._failure:
            raise self._failure
        self._queue.put((metrics, step))

    def close(self) -> None:
        """Send what is queued, and end the MLflow run. The exception in flight sets its status."""
        error = sys.exception()
        is_interrupted = error is not None and not isinstance(error, Exception)
        if is_interrupted:
            status = "KILLED"
        elif error:
            status = "FAILED"
        else:
            status = "FINISHED"
        self._queue.put(status)
        self._thread.join(_INTERRUPTED_SECONDS if is_interrupted else _CLOSING_SECONDS)
        if self._failure:
            raise self._failure
        if self._thread.is_alive() and not is_interrupted:
            raise TimeoutError("its server does not answer")

    def _send_until_closed(self) -> None:
        try:
            from mlflow import MlflowClient

            client = MlflowClient()
            run_id, last_step = self._open_run(client)
            messages: list[_Message] = list(self._earlier)
            self._earlier = []
            while True:
                messages += self._drain_queue(block=not messages)
                entries = [message for message in messages if isinstance(message, tuple)]
                last_step = _send(client, run_id, entries, last_step)
                last_message = messages[-1]
                if isinstance(last_message, str):
                    client.set_terminated(run_id, last_message)
                    return
                messages = []
        except Exception as error:
            self._failure = error

    def _drain_queue(self, *, block: bool) -> Iterator[_Message]:
        """Yield all that is queued. With `block`, wait until there is at least one message."""
        try:
            yield self._queue.get(block)
            while True:
                yield self._queue.get_nowait()
        except Empty:
            return

    def _open_run(self, client: Any) -> tuple[str, int]:
        """Resume or create the MLflow run. Returns its id, and the last step that it has or -1."""
        from mlflow.exceptions import MlflowException

        run_id = self._attempt.recall("mlflow")
        if run_id:
            try:
                run = client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    client.update_run(run_id, "RUNNING")
                    return run_id, int(run.data.metrics.get("env_steps", -1))
            except MlflowException as error:
                # A tracking store that does not know the id gets a new run, with all steps.
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return self._create_run(client), -1

    def _create_run(self, client: Any) -> str:
        """Create an MLflow run with the config as its parameters, and return its id."""
        from mlflow.entities import Param

        attempt = self._attempt
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or attempt.config["name"]
        experiment = client.get_experiment_by_name(name)
        if experiment:
            experiment_id = experiment.experiment_id
        else:
            experiment_id = client.create_experiment(name)
        run_id = client.create_run(experiment_id, run_name=attempt.run_dir.name).info.run_id
        params = [
            Param(_valid_key(key), text[:_LONGEST_PARAM])
            for key, text in _flatten(attempt.config, "")
        ]
        for start in range(0, len(params), _MOST_PARAMS):
            client.log_batch(run_id, params=params[start : start + _MOST_PARAMS])
        attempt.remember("mlflow", run_id)
        return run_id


def _send(client: Any, run_id: str, entries: list[_Entry], last_step: int) -> int:
    """Send the entries after `last_step`, and return the new last step.

    No request splits a step, so that a kill leaves each step whole or absent.
    """
    from mlflow.entities import Metric

    batch: list[Metric] = []
    now_ms = int(1000 * time.time())
    for metrics, step in entries:
        if step <= last_step:
            continue
        if batch and len(batch) + len(metrics) > _MOST_METRICS:
            client.log_batch(run_id, batch)
            batch = []
        for name, value in metrics.items():
            batch.append(Metric(_valid_key(name), value, now_ms, step))
        last_step = step
    if batch:
        client.log_batch(run_id, batch)
    return last_step


def _valid_key(name: str) -> str:
    """`name` in a form that MLflow accepts. One bad name would fail the whole request."""
    return re.sub(r"[^\w. -]", "_", name)[:_LONGEST_KEY]


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each setting's dotted key, and its value as text."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield prefix + key, value
        else:
            yield prefix + key, json.dumps(value)
