"""The evaluation flow: provision -> score -> release."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect.states import Cancelled

from rllib_lite.flows.hosting import hosted_flow
from rllib_lite.flows.server import prefect_server
from rllib_lite.flows.supervision import Cancellation, obeying_cancel
from rllib_lite.reports.artifacts import evaluation_summary
from rllib_lite.runtime.standalone import Assessment, EvaluationSummary, open_assessment
from rllib_lite.tasks import stages as tasks
from rllib_lite.tasks.page import publish

_ready: ContextVar[Assessment | None] = ContextVar("assessment", default=None)


@contextlib.contextmanager
def _prepared(**request: Any) -> Iterator[None]:
    with open_assessment(**request) as assessment, prefect_server(assessment.crew.provision):
        token = _ready.set(assessment)
        try:
            yield
        finally:
            _ready.reset(token)


@hosted_flow(_prepared, lambda parameters: f"evaluate-{Path(parameters['run_dir']).name}")
def evaluate(
    run_dir: Path,
    episodes: int | None = None,
    problems: Path | None = None,
    best: bool = False,
    workers: int | None = None,
    video: bool = False,
) -> EvaluationSummary:
    """Score a run's last checkpoint, or its best, playing each problem exactly once.

    Without `problems` it plays the run's held-out ones or, if it has none, 100 `episodes`.
    `workers` is by default the run's `rollout.workers`. `video` adds a GIF of the first episode.
    """
    with contextlib.ExitStack() as stack:
        assessment = _ready.get() or stack.enter_context(
            open_assessment(run_dir, episodes, problems, best, workers, video)
        )
        try:
            with obeying_cancel():
                return run_assessment(assessment)
        except Cancellation:
            return Cancelled()  # type: ignore[return-value]


def run_assessment(assessment: Assessment) -> EvaluationSummary:
    stages = tasks.retried_as(assessment.config.faults)
    stages.provision(assessment)
    summary = stages.score(assessment)
    publish("evaluation", evaluation_summary(summary))
    return summary
