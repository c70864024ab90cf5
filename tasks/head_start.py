"""Training while the embedded Prefect server is still starting, and recording that afterwards.

No flow run can exist until the server answers, which takes longer than a short run does. So the
first stages are plain calls. Once the flow run is there, each of them gets its task run. The
log says when that work was really done.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Concatenate

from prefect import get_run_logger

from rllib_lite.errors import counted
from rllib_lite.hosting.embedded_server import EmbeddedServer
from rllib_lite.hosting.messages import show_warnings, warnings_kept
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.stages import P, R
from rllib_lite.storage.records import Metrics, Result
from rllib_lite.tasks.retries import PLAIN, reported
from rllib_lite.tasks.stages import advance_quickly, name_of_task, pass_on_to_tasks
from rllib_lite.tasks.stoppable import StoppableTask


@dataclass
class _EarlyTask:
    """Work that would have been one task run, had there been a server."""

    task: str
    run_name: str
    began: datetime
    seconds: float = 0
    result: Result | None = None
    error: Exception | None = None


class HeadStart(contextlib.ExitStack):
    """What `run` does before its flow run exists. The `with` block must last until the run ends."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self.metrics: list[Metrics] = []
        """The metrics of the iterations that were finished early."""
        self._tasks: list[_EarlyTask] = []
        self._warnings: list[logging.LogRecord] = []
        self._error: Exception | None = None

    def train(self, server: EmbeddedServer) -> None:
        """Start the workers, and train until `server` is ready or no iteration is left."""
        run = self._run
        if run.is_over:
            return
        run.workers.provision()
        if not run.workers.placement.suits_head_start:
            return

        server.give_way()
        with warnings_kept(self._warnings):
            run.store.set_status("running", flow_run_id=run.store.status.get("flow_run_id"))
            self.enter_context(run.logging_metrics())
            run.listeners.append(self.metrics.append)
            try:
                while run.has_iterations_left and not server.has_answered():
                    self._advance(server.has_answered)
            except Exception as error:
                if not pass_on_to_tasks(run, error):
                    self._error = error
            run.listeners.remove(self.metrics.append)

    def record(self) -> None:
        """Add the early work to the current flow run. Raises the error that ended it, if any."""
        if self._tasks:
            get_run_logger().info(
                "The next %s ran while the Prefect server was starting: from %s, for %.2f s.",
                counted(len(self._tasks), "task"),
                self._tasks[0].began.isoformat(" ", "milliseconds"),
                sum(early.seconds for early in self._tasks),
            )
        for early in self._tasks:
            task = StoppableTask(_report, name=early.task, task_run_name=early.run_name, **PLAIN)
            task(early, return_state=True)
        show_warnings(self._warnings)
        error = self._error
        self._tasks = []
        self._warnings = []
        self._error = None
        if error:
            raise error

    def _advance(self, is_server_ready: Callable[[], bool]) -> None:
        run = self._run
        if not run.is_quick:
            advance(run, self._call)
            return
        with self._noting("block", f"iterations from {run.checkpoint.next_iteration}"):
            advance_quickly(run, until=is_server_ready)

    def _call(
        self,
        stage: Callable[Concatenate[int, P], R],
        iteration: int,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """The `StageCaller` that calls a stage directly, and notes it for `record`."""
        with self._noting(stage.__name__, name_of_task(stage).format(iteration=iteration)) as early:
            result = stage(iteration, *args, **kwargs)
            early.result = result
        return result

    @contextlib.contextmanager
    def _noting(self, task: str, run_name: str) -> Iterator[_EarlyTask]:
        """Note the block's work for `record`, with its duration and any error."""
        early = _EarlyTask(task, run_name, datetime.now().astimezone())
        self._tasks.append(early)
        started = time.perf_counter()
        try:
            yield early
        except Exception as error:
            early.error = error
            raise
        finally:
            early.seconds = time.perf_counter() - started


def _report(early: _EarlyTask) -> None:
    get_run_logger().debug("This ran from %s, for %.2f s.", early.began, early.seconds)
    if early.error:
        raise early.error
    if early.result:
        reported(early.result)
