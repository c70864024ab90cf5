"""One MLflow run for a run directory, however often it is resumed."""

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

_CLOSING_SECONDS, _INTERRUPTED_SECONDS = 60, 3
_MOST_METRICS, _MOST_PARAMS = 1000, 100
"""In one request."""
_Entry = tuple[Mapping[str, float], int]


class MLflow:
    """All calls are made in a thread, since the client waits minutes for a server that is away."""

    def __init__(self, attempt: Attempt) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        self._attempt, self._queue = attempt, SimpleQueue[_Entry | str]()
        self._earlier = list(attempt.missed(-1))
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self._failure:
            raise self._failure
        self._queue.put((metrics, step))

    def close(self) -> None:
        error = sys.exception()
        is_interrupted = error is not None and not isinstance(error, Exception)
        self._queue.put("KILLED" if is_interrupted else "FAILED" if error else "FINISHED")
        self._thread.join(_INTERRUPTED_SECONDS if is_interrupted else _CLOSING_SECONDS)
        if self._failure:
            raise self._failure
        if self._thread.is_alive() and not is_interrupted:
            raise TimeoutError("its server does not answer")

    def _follow(self) -> None:
        try:
            from mlflow import MlflowClient

            client = MlflowClient()
            run, last = self._open(client)
            waiting: list[_Entry | str] = [*self._earlier]
            while True:
                waiting += self._taken(block=not waiting)
                last = _send(client, run, [own for own in waiting if isinstance(own, tuple)], last)
                if isinstance(status := waiting[-1], str):
                    return client.set_terminated(run, status)
                waiting, self._earlier = [], []
        except Exception as error:
            self._failure = error

    def _taken(self, *, block: bool) -> Iterator[_Entry | str]:
        try:
            yield self._queue.get(block)
            while True:
                yield self._queue.get_nowait()
        except Empty:
            return

    def _open(self, client: Any) -> tuple[str, int]:
        """The run's id, and the last step that it has."""
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        attempt = self._attempt
        if known := attempt.recall("mlflow"):
            try:
                if (found := client.get_run(known)).info.lifecycle_stage == "active":
                    client.update_run(known, "RUNNING")
                    return known, int(found.data.metrics.get("env_steps", -1))
            except MlflowException as error:  # In another store, it gets a new one with all steps.
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or attempt.config["name"]
        experiment = client.get_experiment_by_name(name)
        place = experiment.experiment_id if experiment else client.create_experiment(name)
        run = client.create_run(place, run_name=attempt.run_dir.name).info.run_id
        params = [Param(_key(key), text[:500]) for key, text in _flat(attempt.config, "")]
        for start in range(0, len(params), _MOST_PARAMS):
            client.log_batch(run, params=params[start : start + _MOST_PARAMS])
        attempt.remember("mlflow", run)
        return run, -1


def _send(client: Any, run: str, entries: list[_Entry], last: int) -> int:
    """No request splits a step, so that a kill leaves each whole or absent."""
    from mlflow.entities import Metric

    batch, now = list[Metric](), int(1000 * time.time())
    for metrics, step in entries:
        if step > last:
            if batch and len(batch) + len(metrics) > _MOST_METRICS:
                client.log_batch(run, batch)
                batch = []
            batch += [Metric(_key(name), value, now, step) for name, value in metrics.items()]
            last = step
    if batch:
        client.log_batch(run, batch)
    return last


def _key(name: str) -> str:
    """MLflow refuses a whole request for one name that it does not like."""
    return re.sub(r"[^\w. -]", "_", name)[:250]


def _flat(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
