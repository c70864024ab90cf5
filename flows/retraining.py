"""The nightly job: train a candidate from the champion, compare the two, and promote the better."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prefect.events import emit_event
from prefect.exceptions import CancelledRun
from prefect.runtime import flow_run
from prefect.states import Cancelled

from rllib_lite.cluster.providers import shared_cluster
from rllib_lite.config import Config, load_config
from rllib_lite.config.schedules import Promotion, check_comparable, promotion
from rllib_lite.errors import BusyError, InputError, NonFiniteError
from rllib_lite.flows.evaluation import run_assessment
from rllib_lite.flows.hosting import hosted_flow
from rllib_lite.flows.server import prefect_server
from rllib_lite.flows.supervision import Cancellation, close_dead_flow_run, obeying_cancel
from rllib_lite.flows.training import train
from rllib_lite.problems.lines import is_id
from rllib_lite.problems.table import ProblemTable
from rllib_lite.reports.artifacts import tick_summary
from rllib_lite.runtime.champions import Entry, Job, Tick
from rllib_lite.runtime.crew import slots_for
from rllib_lite.runtime.history import History
from rllib_lite.runtime.identity import data_digests, identity_of
from rllib_lite.runtime.records import Evaluation
from rllib_lite.runtime.run import Run, open_run
from rllib_lite.runtime.standalone import open_assessment
from rllib_lite.runtime.verdicts import Verdict, judge, read_returns
from rllib_lite.tasks.page import publish
from rllib_lite.tasks.policy import in_brief

_log = logging.getLogger(__name__)
_MOST_ATTEMPTS = 3
"""A candidate that keeps killing its process must not outlive the config that caused it."""


@contextlib.contextmanager
def _prepared(config: Config | str, job_dir: Path, **rules: Any) -> Iterator[None]:
    promotion(**rules)
    with prefect_server():
        yield


@hosted_flow(_prepared, lambda parameters: f"retrain-{Path(parameters['job_dir']).name}")
def retrain(
    config: Config | str,
    job_dir: Path,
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
        return run_tick(load_config(config), Job(job_dir), rules)


@contextlib.contextmanager
def announcing_failure(job_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, BusyError | CancelledRun):
            _announce(job_dir, "failed", {"reason": str(error) or repr(error)})
        raise


def _announce(job_dir: Path, event: str, payload: dict[str, Any]) -> None:
    resource = {
        "prefect.resource.id": f"rllib-lite.job.{job_dir.name}",
        "prefect.resource.name": job_dir.name,
    }
    emit_event(f"rllib-lite.retrain.{event}", resource, payload=payload)


def run_tick(config: Config, job: Job, rules: Promotion) -> dict[str, Any]:
    check_comparable(config)
    try:
        with job.ticking(), obeying_cancel():
            pending = job.read().pending
            slots = slots_for(config, *([load_config(pending.config)] if pending else []))
            with shared_cluster(config, job.root, slots):
                entry = job.describe(_tick(config, job, rules))
    except (Cancellation, CancelledRun):
        return Cancelled(message="The next tick continues the candidate.")  # type: ignore[return-value]
    publish("summary", tick_summary(entry))
    return entry


def _tick(config: Config, job: Job, rules: Promotion) -> Entry:
    inputs = identity_of(config, data_digests(config), config.iterations)
    if left := job.read().pending:
        close_dead_flow_run(left.flow_run_id)
    if left and left.attempts < _MOST_ATTEMPTS:
        # Where it runs, and with what deadlines, may be just what has been corrected.
        now = config.model_dump(mode="json", include={"cluster", "faults", "loggers"})
        left = left.model_copy(update={"config": left.config | now})
        if left.inputs == inputs and (left.start == _start(job, rules) or not left.failed):
            return _see_through(left, job, rules)
        if not left.failed:
            try:
                with announcing_failure(job.root):
                    _see_through(left, job, rules)
            except CancelledRun:
                raise
            except Exception as error:
                _log.warning("Tick %d could not be finished: %s", left.number, in_brief(error))
    ledger = job.read()
    if rules.skip_unchanged and (last := ledger.last_judged) and last.inputs == inputs:
        reason = f"config and data are those of tick {last.tick}"
        return Entry(event="skipped", tick=last.tick, champion=ledger.champion, reason=reason)
    number = ledger.next_tick
    # A new seed, so that a job does not select its champions on the same episodes for ever.
    settings = config.model_dump(mode="json") | {"seed": config.seed + number - 1}
    tick = Tick(number=number, config=settings, start=_start(job, rules), inputs=inputs)
    return _see_through(tick, job, rules)


def _start(job: Job, rules: Promotion) -> int | None:
    return job.read().champion if rules.from_champion else None


def _see_through(tick: Tick, job: Job, rules: Promotion) -> Entry:
    attempt = {"attempts": tick.attempts + 1, "failed": False, "flow_run_id": flow_run.id}
    with job.editing() as ledger:
        ledger.pending = tick = tick.model_copy(update=attempt)
    facts: dict[str, Any] = {"tick": tick.number, "inputs": tick.inputs}
    facts["run"] = str(job.candidate(tick.number).relative_to(job.root))
    _log.info("Tick %d: training in %s", tick.number, facts["run"], extra={"news": True})
    try:
        _train(tick, job)
        entry = _decide(tick, job, rules.confidence, facts)
    except CancelledRun:
        raise
    except Exception as error:
        with job.editing() as ledger:
            hopeless = isinstance(error, InputError | NonFiniteError)
            ledger.pending = None if hopeless else tick.model_copy(update={"failed": True})
            why = in_brief(error)
            ledger.history.append(
                Entry(event="failed", champion=ledger.champion, reason=why, **facts)
            )
        raise
    _announce(job.root, entry.event, job.describe(entry))
    if rules.keep_runs:
        job.prune(rules.keep_runs)
    return entry


def _train(tick: Tick, job: Job) -> None:
    config, run_dir = load_config(tick.config), job.candidate(tick.number)
    start = job.champion(tick.start) if tick.start else None
    try:
        with open_run(config, run_dir, start, own_data=True) as run:
            if start and config.evaluation.holdout:
                _warn_of_numbered_problems(run)
            if not run.is_over:
                name = f"{job.root.name}-candidate-{tick.number}"
                train.with_options(flow_run_name=lambda: name)(config, run_dir, start)
    except InputError as error:
        if start and "--from" in str(error):
            raise InputError(
                f"{str(error).replace('--from', 'the champion')}, or turn from_champion off "
                "(--no-from-champion)"
            ) from None
        raise


def _warn_of_numbered_problems(run: Run) -> None:
    assert run.training_problems is not None
    if not any(map(is_id, ProblemTable(run.path(run.training_problems))[0].row)):
        _log.warning(
            "The problems have no `id`, so they are held out by position. If rows are removed or "
            "reordered, the champion has trained on some that are now held out. Add an `id` column."
        )


def _decide(tick: Tick, job: Job, confidence: float, facts: dict[str, Any]) -> Entry:
    history = History.of(job.candidate(tick.number))
    while True:
        champion = job.read().champion
        verdict = _compare(history, job.champion(champion) if champion else None, confidence)
        if verdict.promotes:
            job.copy_out(tick.number)
        with job.editing() as ledger:
            if ledger.champion == champion:  # Unless it was rolled back meanwhile.
                entry = Entry(
                    event="promoted" if verdict.promotes else "rejected",
                    champion=tick.number if verdict.promotes else champion,
                    data=history.data.digests,
                    verdict=verdict,
                    **facts,
                )
                ledger.history.append(entry)
                ledger.pending = None
                return entry


def _compare(candidate: History, champion: Path | None, confidence: float) -> Verdict:
    """The candidate's side is the evaluation that ended its run."""
    final = Evaluation(**candidate.status["evaluation"])
    ours = read_returns(candidate.files.verified(final.results))
    if champion is None:
        return judge(ours, None, confidence)
    with open_assessment(candidate.files.root, len(ours), rival=champion) as assessment:
        theirs = read_returns(Path(run_assessment(assessment)["results"]))
    return judge(ours, theirs, confidence)
