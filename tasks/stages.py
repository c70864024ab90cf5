"""One task for each stage."""

import logging
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from rllib_lite.config.schema import FaultsConfig
from rllib_lite.reports.curve import draw_curve
from rllib_lite.runtime import stages
from rllib_lite.runtime.files import CURVE
from rllib_lite.runtime.history import History
from rllib_lite.runtime.records import (
    Checkpoint,
    Collected,
    Evaluation,
    File,
    Imagined,
    Persisted,
    Selection,
    Trained,
)
from rllib_lite.runtime.run import Run
from rllib_lite.runtime.standalone import Assessment, EvaluationSummary
from rllib_lite.tasks.policy import in_brief, reported, retry_options

_log = logging.getLogger(__name__)
_BLOCK_SECONDS = 5

# Prefect's own cache is off: `reported` says why.
_PLAIN: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
_RETRIED = _PLAIN | retry_options(FaultsConfig())


@task(task_run_name="provision", **_RETRIED)
def provision(run: Run | Assessment) -> None:
    run.crew.provision()


@task(task_run_name="initialize", **_RETRIED)
def initialize(run: Run) -> Trained:
    return reported(stages.initialize(run))


@task(task_run_name="collect {checkpoint.next_iteration}", **_RETRIED)
def collect(run: Run, checkpoint: Checkpoint, round: int = 0) -> Collected:
    return reported(stages.collect(run, checkpoint, round))


@task(task_run_name="persist {collected.iteration}", **_RETRIED)
def persist(run: Run, collected: Collected) -> Persisted:
    return reported(stages.persist(run, collected))


@task(task_run_name="filter {iteration}", **_RETRIED)
def filter(run: Run, iteration: int, batches: Sequence[File]) -> Selection:
    return reported(stages.filter(run, iteration, batches))


@task(task_run_name="fit {checkpoint.next_iteration}", **_RETRIED)
def fit(run: Run, checkpoint: Checkpoint, batches: Sequence[File]) -> Trained:
    return reported(stages.fit(run, checkpoint, batches))


@task(task_run_name="imagine {checkpoint.next_iteration}", **_RETRIED)
def imagine(run: Run, checkpoint: Checkpoint, batches: Sequence[File]) -> Imagined:
    return reported(stages.imagine(run, checkpoint, batches))


@task(task_run_name="train {checkpoint.next_iteration}", **_RETRIED)
def train(
    run: Run, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
) -> Trained:
    return reported(stages.train(run, checkpoint, batches, selection))


@task(task_run_name="evaluate {iteration}", **_RETRIED)
def evaluate(run: Run, iteration: int, weights: File, episodes: int) -> Evaluation:
    return reported(stages.evaluate(run, iteration, weights, episodes))


@task(task_run_name="score {assessment.iteration}", **_RETRIED)
def score(assessment: Assessment) -> EvaluationSummary:
    return assessment.score()


@task(task_run_name="iterations from {run.progress.checkpoint.next_iteration}", **_PLAIN)
def block(run: Run, iterate: Callable[[Run, Any], None]) -> None:
    """Run quick iterations through the plain stage functions, for a few seconds.

    A failure ends the block. The iteration then runs as separate tasks, each with its full
    retries, and what had finished is a cache hit.
    """
    deadline = time.monotonic() + _BLOCK_SECONDS
    try:
        while run.quick and run.has_iterations_left and time.monotonic() < deadline:
            iterate(run, stages)
    except Exception as error:
        if not (getattr(error, "retryable", True) and run.config.faults.retries):
            raise
        failed = run.progress.iteration + 1
        _log.warning("iteration %d failed, and is tried again: %s", failed, in_brief(error))
        run.quick = False


@task(task_run_name="report", **_PLAIN)
def report(run: Run) -> None:
    try:
        run.files.write(CURVE, draw_curve(History(run.files.root)))
    except Exception as error:  # A picture is not worth a run.
        _log.warning("The learning curve could not be drawn: %s", error)


@task(task_run_name="release", **_PLAIN)
def release(run: Run, gently: bool) -> None:
    run.crew.release(gently=gently)


def retried_as(faults: FaultsConfig) -> SimpleNamespace:
    """The stage tasks, by name, with a run's own retries."""
    options = retry_options(faults)
    retried = (
        provision,
        initialize,
        collect,
        persist,
        filter,
        fit,
        imagine,
        train,
        evaluate,
        score,
    )
    return SimpleNamespace(**{stage.name: stage.with_options(**options) for stage in retried})
