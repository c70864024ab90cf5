"""The evaluation flow, which scores a checkpoint of a stored run: provision -> score -> release.

The work itself is in `jobs/evaluation.py`. This module makes tasks of it and shows the result.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import prefect_server
from rllib_lite.hosting.supervision import completed, obeying_the_ui
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.scoring import ScoringJob
from rllib_lite.reports import headlines
from rllib_lite.reports.artifacts import evaluation_summary
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.tasks import stages as tasks
from rllib_lite.tasks.page import conclude


def run_evaluation(job: ScoringJob) -> EvaluationSummary:
    """Run the tasks of an opened evaluation in the current flow run."""
    get_run_logger().info("Evaluating %s, at iteration %d.", job.owner, job.iteration)
    tasks.provision(job.workers)
    return tasks.score(job)


def supervised_evaluation(job: ScoringJob) -> Any:
    """`run_evaluation` as the whole of a flow run. Returns the state Completed with its result."""
    with obeying_the_ui(job.workers.stop_flag):
        summary = run_evaluation(job)
    headline = headlines.of_evaluation(summary, job.owner)
    conclude(headline, {"evaluation": evaluation_summary(summary, job.owner)})
    return completed(summary, headline)


@contextlib.contextmanager
def _prepared(**request: Any) -> Iterator[Callable[[], EvaluationSummary]]:
    """Refuse bad input before anything slow starts, then start Prefect and the workers together."""
    with open_evaluation(**request) as job, prefect_server(job.workers.provision):
        yield partial(supervised_evaluation, job)


@hosted_flow(_prepared, lambda parameters: f"evaluate-{Path(parameters['run_dir']).name}")
def evaluate(
    run_dir: Path | str,
    episodes: int | None = None,
    problems: Path | None = None,
    best: bool = False,
    workers: int | None = None,
    video: bool = False,
    encoding: str | None = None,
    samples: int | None = None,
    checkpoint: str | int | None = None,
    data: Path | str | None = None,
    columns: dict[str, Any] | str | None = None,
) -> EvaluationSummary:
    """Score one checkpoint of a run, playing each problem exactly once.

    `checkpoint` is "first", "best", "last" or an iteration. By default it is the last, or with
    `best` the best.
    Without `problems` it plays the run's held-out ones or, if it has none, 100 `episodes`.
    `workers` is by default the run's `rollout.workers`. `video` adds a GIF of the first episode.
    `encoding` is that of `problems`. `samples` replaces the run's `evaluation.samples`.
    With a log as `data`, or if the run has no environment, the policy is estimated and not played.
    `columns` replaces the run's `offline.columns` for reading `data`.
    """
    with open_evaluation(
        run_dir,
        episodes=episodes,
        problems=problems,
        best=best,
        workers=workers,
        video=video,
        encoding=encoding,
        samples=samples,
        checkpoint=checkpoint,
        data=data,
        columns=columns,
    ) as job:
        return supervised_evaluation(job)
