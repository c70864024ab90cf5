"""The Prefect tasks that the built-in flows are made of.

`AsTasks` makes a task of any stage function in `pipeline/`, and `block` runs many quick iterations
in one task. The others come before and after the training loop.
"""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any, Concatenate

from prefect import Task, get_run_logger

from rllib_lite.config.sections.operation import FaultsConfig
from rllib_lite.errors import in_brief
from rllib_lite.jobs.scoring import ScoringJob
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.stages import P, R, directly, initialize
from rllib_lite.reports.curve import draw_curve
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CURVE
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.tasks.retries import PLAIN, reported, retried
from rllib_lite.tasks.stoppable import StoppableTask, stoppable_task
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)
_BLOCK_SECONDS = 5


class AsTasks:
    """The `StageCaller` that makes each stage a task, named by its function and its iteration."""

    def __init__(self, faults: FaultsConfig) -> None:
        self._options = retried(faults)
        self._tasks: dict[object, Task[..., Any]] = {}

    def __call__(
        self,
        stage: Callable[Concatenate[int, P], R],
        iteration: int,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Run `stage(iteration, ...)` as a task, with the run's retries."""
        if stage not in self._tasks:
            self._tasks[stage] = self._task_for(stage)
        return self._tasks[stage](iteration, *args, **kwargs)

    def _task_for(self, stage: Callable[..., Any]) -> Task[..., Any]:
        @functools.wraps(stage)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            return reported(stage(*args, **kwargs))

        return StoppableTask(reporting, task_run_name=name_of_task(stage), **self._options)


def name_of_task(stage: Callable[..., Any]) -> str:
    """The name of a stage's task run, as a template in which `iteration` is to be filled in."""
    return stage.__name__ if stage is initialize else stage.__name__ + " {iteration}"


def provision(workers: Workers) -> None:
    """Connect to the cluster and build the workers, as a task with retries."""

    def provision() -> None:
        if not workers.have_started:
            where = " on Ray" if workers.placement.uses_ray else ""
            get_run_logger().info("Starting the workers%s.", where)
        workers.provision()
        get_run_logger().info(
            "It uses %s, because %s.", workers.placement, workers.placement.reason
        )

    task = StoppableTask(provision, task_run_name="provision", **retried(workers.faults))
    task()


def score(job: ScoringJob) -> EvaluationSummary:
    """Play and score the episodes of an evaluation, as a task with retries."""
    options = retried(job.config.faults)
    task = StoppableTask(job.score, task_run_name=f"score {job.iteration}", **options)
    return task()


@stoppable_task(task_run_name="iterations from {run.checkpoint.next_iteration}", **PLAIN)
def block(run: Run) -> None:
    """Run quick iterations through the plain stage functions, for a few seconds.

    A task for each stage would cost tens of milliseconds. A failure ends the block. The iteration
    then runs as separate tasks, each with its full retries, and what had finished is a cache hit.
    """
    deadline = time.monotonic() + _BLOCK_SECONDS
    try:
        advance_quickly(run, until=lambda: time.monotonic() > deadline)
    except Exception as error:
        if not pass_on_to_tasks(run, error):
            raise


def advance_quickly(run: Run, until: Callable[[], bool]) -> None:
    """Run iterations as plain calls, for as long as they are quick and `until` returns false."""
    while run.is_quick and not until():
        advance(run, directly)


def pass_on_to_tasks(run: Run, error: Exception) -> bool:
    """Have an iteration that failed as plain calls run again as tasks. False if it may not."""
    if not (getattr(error, "retryable", True) and run.config.faults.retries):
        return False
    _log.warning("iteration %d failed, and is tried again: %s", run.iteration + 1, in_brief(error))
    run.slow_down()
    return True


@stoppable_task(task_run_name="report", **PLAIN)
def report(run: Run) -> None:
    """Draw the learning curve into the run directory."""
    try:
        run.storage.write(CURVE, draw_curve(History(run.storage)))
    except Exception as error:  # A picture is not worth a run.
        _log.warning("The learning curve could not be drawn: %s", error)


@stoppable_task(task_run_name="release", **PLAIN)
def release(workers: Workers, gently: bool) -> None:
    """End the workers and give up the cluster. `gently` lets environments close first."""
    workers.release(gently=gently)
