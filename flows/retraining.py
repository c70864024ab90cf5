"""The retraining flow: train a candidate from the champion, and promote it if it is better.

One run of it is a tick of a job, which is usually on a schedule. The tick itself is in
`jobs/retraining.py`. This module gives it Prefect's subflows, tasks and events.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prefect.events import emit_event
from prefect.runtime import flow_run

from rllib_lite.config import Config, load_config
from rllib_lite.config.schedules import Promotion, promotion
from rllib_lite.errors import BusyError
from rllib_lite.errors.redaction import redacted
from rllib_lite.flows.evaluation import run_evaluation
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting import supervision
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import prefect_server
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.retraining import run_tick
from rllib_lite.pipeline.run import Run
from rllib_lite.reports.artifacts import tick_summary
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.tasks.page import publish


@contextlib.contextmanager
def _prepared(config: Config | str, job_dir: Location, **rules: Any) -> Iterator[None]:
    """Refuse bad input before a server is started."""
    if not isinstance(config, str):
        load_config(config)  # Refuses a credential before Prefect stores the flow's parameters.
    place(job_dir)
    promotion(**rules)
    with prefect_server():
        yield


@hosted_flow(_prepared, lambda parameters: f"retrain-{Path(parameters['job_dir']).name}")
def retrain(
    config: Config | str,
    job_dir: Path | str,
    confidence: float = 0.95,
    skip_unchanged: bool = False,
    from_champion: bool = True,
    keep_runs: int | None = None,
) -> dict[str, Any]:
    """One tick of the job in `job_dir`. Returns its entry in the champion's history.

    The champion is `job_dir / "champion"`. Work that a killed tick left is finished first.
    """
    rules = promotion(
        confidence=confidence,
        skip_unchanged=skip_unchanged,
        from_champion=from_champion,
        keep_runs=keep_runs,
    )
    with announcing_failure(job_dir):
        return run_retraining(load_config(config), job_dir, rules)


def run_retraining(config: Config, job_dir: Location, rules: Promotion) -> dict[str, Any]:
    """The body of `retrain`: one tick in the current flow run, which then shows its outcome."""
    job = Job(job_dir)
    try:
        with supervision.obeying_cancel():
            outcome = run_tick(config, job, rules, _PrefectHost(job_dir))
            event = job.describe(outcome)
    except supervision.Cancellation:
        return supervision.cancelled("The next tick continues the candidate.")
    publish("summary", tick_summary(event))
    return event


@contextlib.contextmanager
def announcing_failure(job_dir: Location) -> Iterator[None]:
    """Emit the job's `failed` event if the block raises, unless only because the job is busy."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, BusyError):
            reason = redacted(str(error) or repr(error))
            _PrefectHost(job_dir).announce("failed", {"reason": reason})
        raise


class _PrefectHost:
    """What a tick needs of Prefect, which `jobs/` does not import."""

    evaluate = staticmethod(run_evaluation)
    close_dead_flow_run = staticmethod(supervision.close_dead_flow_run)

    def __init__(self, job_dir: Location) -> None:
        self._name = place(job_dir).name
        self.flow_run_id = flow_run.id

    def train(self, run: Run, name: str, start: Place | None) -> None:
        """Train the candidate as a subflow called `name`. `start` is where its weights are from."""
        with supervision.in_subflow():
            train_open_run(run, start, name)

    def announce(self, event: str, payload: Mapping[str, object]) -> None:
        """Emit a Prefect event about the job, which an automation can act on."""
        resource = {
            "prefect.resource.id": f"rllib-lite.job.{self._name}",
            "prefect.resource.name": self._name,
        }
        emit_event(f"rllib-lite.retrain.{event}", resource, payload=dict(payload))
