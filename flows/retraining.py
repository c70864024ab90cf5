"""The retraining flow: train a candidate from the champion, and promote it if it is better.

One run of it is a tick of a job, which is usually on a schedule. The tick itself is in
`jobs/retraining.py`. This module gives it Prefect's subflows, tasks and events.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prefect import get_run_logger
from prefect.events import emit_event
from prefect.runtime import flow_run

from rllib_lite.config import Config, load_config
from rllib_lite.config.schedules import Promotion, promotion
from rllib_lite.errors import BusyError
from rllib_lite.errors.redaction import redacted
from rllib_lite.flows.evaluation import run_evaluation
from rllib_lite.flows.training import train_open_run
from rllib_lite.hosting import supervision
from rllib_lite.hosting.abandoned import close_dead_flow_run
from rllib_lite.hosting.hosted_flow import hosted_flow
from rllib_lite.hosting.server import prefect_server
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.retraining import run_tick
from rllib_lite.jobs.scoring import ScoringJob
from rllib_lite.pipeline.run import Run
from rllib_lite.reports import headlines
from rllib_lite.reports.artifacts import evaluation_summary, summary_card, tick_summary
from rllib_lite.reports.headlines import Headline
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.tasks.page import conclude, publish, unrank_pruned_runs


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


def run_retraining(config: Config, job_dir: Location, rules: Promotion) -> Any:
    """The body of `retrain`: one tick in the current flow run. Returns the state Completed."""
    job = Job(job_dir)
    try:
        with supervision.obeying_the_ui():
            tick = job.describe(run_tick(config, job, rules, _PrefectHost(job_dir)))
    except supervision.STOPS as stop:
        headline = _interrupted(job, supervision.advice_after(stop))
        conclude(headline, {"summary": summary_card(headline)})
        raise
    if rules.keep_runs:
        unrank_pruned_runs(job.root)
    headline = headlines.of_tick(tick)
    conclude(headline, {"summary": tick_summary(tick)})
    return supervision.completed(tick, headline)


def _interrupted(job: Job, advice: str) -> Headline:
    """Where `job` stands after its tick was cut short, which may be just after the decision."""
    ledger = job.read()
    champion = f"The champion is that of tick {ledger.champion}." if ledger.champion else ""
    if not ledger.pending:
        return Headline(f"Interrupted, with no candidate left to judge. {champion}".strip())
    tick = f"tick {ledger.pending.number}"
    return Headline(f"Interrupted before {tick} was judged. {advice}", (f"{tick} not judged",))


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

    close_dead_flow_run = staticmethod(close_dead_flow_run)

    def __init__(self, job_dir: Location) -> None:
        self._name = place(job_dir).name
        self.flow_run_id = flow_run.id

    def train(self, run: Run, name: str, start: Place | None) -> None:
        """Train the candidate as a subflow called `name`. `start` is where its weights are from."""
        get_run_logger().info("Training the candidate, in the subflow %s.", name)
        with supervision.in_subflow():
            train_open_run(run, start, name)

    def evaluate(self, job: ScoringJob) -> EvaluationSummary:
        """Have the champion play the candidate's episodes, and show its score."""
        summary = run_evaluation(job)
        publish({"evaluation": evaluation_summary(summary, job.owner)})
        return summary

    def announce(self, event: str, payload: Mapping[str, object]) -> None:
        """Emit a Prefect event about the job, which an automation can act on."""
        resource = {
            "prefect.resource.id": f"rllib-lite.job.{self._name}",
            "prefect.resource.name": self._name,
        }
        emit_event(f"rllib-lite.retrain.{event}", resource, payload=dict(payload))
