"""One tick of a retraining job: train a candidate, and promote it if it beats the champion.

A tick is recorded as pending before it trains, so the next one can finish it after a kill.
`champions.py` keeps the job's folder, and the flow supplies all that needs Prefect as a `TickHost`.
"""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

from rllib_lite.arguments.placeholders import with_placeholders_of
from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config, load_config
from rllib_lite.config.loading import stored_config
from rllib_lite.config.schedules import Promotion, check_comparable
from rllib_lite.errors import (
    InputError,
    NonFiniteError,
    StartingWeightsError,
    in_brief,
    redacting_errors,
)
from rllib_lite.errors.redaction import redacted
from rllib_lite.jobs.champions import Event, Job, Tick
from rllib_lite.jobs.comparison import Comparison, compare_by, compare_with_baseline
from rllib_lite.jobs.estimated_comparison import EstimatedCandidate
from rllib_lite.jobs.evaluation import open_evaluation
from rllib_lite.jobs.scoring import ScoringJob
from rllib_lite.pipeline.datasets import data_digests
from rllib_lite.pipeline.dependencies import (
    Dependencies,
    code_for,
    in_words,
)
from rllib_lite.pipeline.identity import request_digest
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.verdict.baseline import baseline_digests
from rllib_lite.pipeline.verdict.pairing import read_scores
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import file_at, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.inputs import read_outputs
from rllib_lite.storage.places import Place, inside
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.tables.lines import is_id
from rllib_lite.user_code.modules import digests_of
from rllib_lite.workers.provisioning import shared_cluster

_log = logging.getLogger(__name__)
_MOST_ATTEMPTS = 3
"""A candidate that keeps killing its process must not outlive the config that caused it."""
_CONFIDENCE_OF_A_VERDICT = 0.975
"""A two-sided 95% interval, as a one-sided test."""


class TickHost(Protocol):
    """What a tick needs of the flow that it runs in."""

    flow_run_id: str | None

    def train(self, run: Run, name: str, start: Place | None) -> None:
        """Train `run` to its end, in a flow run called `name`. `start` has its first weights."""

    def evaluate(self, job: ScoringJob) -> EvaluationSummary:
        """Play the episodes of `job`."""

    def announce(self, event: str, payload: Mapping[str, object]) -> None:
        """Emit an event, such as "promoted", that automations can react to."""

    def close_dead_flow_run(self, dead: str | None) -> None:
        """Close the flow run with the id `dead`, which a killed tick may have left running."""


def run_tick(config: Config, job: Job, rules: Promotion, host: TickHost) -> Event:
    """Run one tick of `job`, and return how it ended. An unfinished tick is finished first."""
    check_comparable(config)
    with redacting_errors(), job.ticking():
        pending = job.read().pending
        configs = [config]
        if pending:
            configs.append(_pending_config(pending.config))
        with shared_cluster(job.storage, configs, code_for(configs)) as cluster:
            return _Retraining(job, rules, host, cluster).tick(config)


class _Retraining:
    """The steps of a tick. The caller holds the job's lock."""

    def __init__(self, job: Job, rules: Promotion, host: TickHost, cluster: Provider) -> None:
        self._job = job
        self._rules = rules
        self._host = host
        self._cluster = cluster

    def tick(self, config: Config) -> Event:
        """Continue the pending tick if it is this same request, and otherwise begin a new one."""
        try:
            dependencies = Dependencies.of(config)
        except InputError:  # Training will raise the same error, and the history then records it.
            dependencies = Dependencies({}, {}, [], {})
        code = digests_of(dependencies.modules) | baseline_digests(config)
        inputs = request_digest(config, data_digests(config), config.iterations, *code.items())

        pending = self._resumable_tick(config)
        if pending:
            # A tick that failed is tried again only if it would still start from the same weights.
            if pending.inputs == inputs and (pending.start == self._start() or not pending.failed):
                return self._train_and_judge(pending)
            if not pending.failed:
                self._finish_if_possible(pending)

        ledger = self._job.read()
        last = ledger.last_judged
        if last and self._can_skip(last, inputs, dependencies):
            reason = f"config, code and data are those of tick {last.tick}"
            return Event(event="skipped", tick=last.tick, champion=ledger.champion, reason=reason)

        number = self._job.free_tick(ledger)
        # A new seed, so that a job does not select its champions on the same episodes for ever.
        settings = config.given() | {"seed": config.seed + number - 1}
        tick = Tick(number=number, config=settings, start=self._start(), inputs=inputs)
        return self._train_and_judge(tick)

    def _can_skip(self, last_judged: Event, inputs: str, dependencies: Dependencies) -> bool:
        """Whether `skip_unchanged` is on, and nothing has changed since the last judged tick."""
        if not self._rules.skip_unchanged or last_judged.inputs != inputs:
            return False
        return self._has_same_files(last_judged.tick, dependencies)

    def _has_same_files(self, tick: int, dependencies: Dependencies) -> bool:
        """Whether the named files and a notebook's definitions are as they were for `tick`."""
        history = History(storage_at(self._job.candidate(tick)))
        if not history.inputs.named_files and any(dependencies.files.values()):
            return False  # The candidate has been deleted, or has no record of them.
        if not history.settings:
            return not dependencies.definitions
        judged_with = dependencies.evaluation_fingerprint(read_outputs(history.storage))
        changes = dependencies.changes_since(history)
        return not (changes.code or changes.data) and judged_with == history.inputs.judged_with

    def _resumable_tick(self, config: Config) -> Tick | None:
        """The tick that an earlier attempt began and did not judge, if it can go on."""
        pending = self._job.read().pending
        if not pending:
            return None
        self._host.close_dead_flow_run(pending.flow_run_id)
        if pending.attempts >= _MOST_ATTEMPTS:
            self._give_up(pending, f"it has had {_MOST_ATTEMPTS} attempts")
            return None
        current = config.model_dump(mode="json")
        settings = with_placeholders_of(pending.config, current)
        # Where it runs, and with what deadlines, may be just what has been corrected.
        for section in ("cluster", "faults", "loggers"):
            settings[section] = current[section]
        changed = self._blocking_changes(pending, _pending_config(settings))
        if changed:
            self._give_up(pending, f"{in_words(changed)} changed before it was judged")
            return None
        return pending.model_copy(update={"config": settings})

    def _blocking_changes(self, tick: Tick, config: Config) -> list[str]:
        """The user's files whose change keeps the candidate of `tick` from going on."""
        history = History(storage_at(self._job.candidate(tick.number)))
        if not history.has_begun:
            return []
        try:
            changes = Dependencies.of(config).changes_since(history)
        except InputError:  # Training it will say what is wrong.
            return []
        if history.ending:
            return changes.data + changes.code
        return changes.data

    def _give_up(self, tick: Tick, reason: str) -> None:
        """Record that `tick` will never be judged. A failed tick is on record already."""
        _log.warning("Tick %d is given up: %s.", tick.number, reason)
        with self._job.editing() as ledger:
            ledger.pending = None
            if not tick.failed:
                ledger.history.append(self._failure(tick, ledger.champion, reason))

    def _failure(self, tick: Tick, champion: int | None, reason: str) -> Event:
        return Event(
            event="failed",
            tick=tick.number,
            champion=champion,
            run=str(inside(self._job.candidate(tick.number), self._job.root)),
            inputs=tick.inputs,
            reason=reason,
        )

    def _start(self) -> int | None:
        """The champion whose weights a new candidate starts from, or None for new weights."""
        return self._job.read().champion if self._rules.from_champion else None

    def _finish_if_possible(self, tick: Tick) -> None:
        """Finish an earlier tick. Its failure is reported, and does not stop the new tick."""
        try:
            self._train_and_judge(tick)
        except Exception as error:
            self._host.announce("failed", {"reason": redacted(str(error) or repr(error))})
            _log.warning("Tick %d could not be finished: %s", tick.number, in_brief(error))

    def _train_and_judge(self, tick: Tick) -> Event:
        """Make one attempt at `tick`, and record its outcome in the job's history."""
        job = self._job
        attempt = {
            "attempts": tick.attempts + 1,
            "failed": False,
            "flow_run_id": self._host.flow_run_id,
        }
        tick = tick.model_copy(update=attempt)
        with job.editing() as ledger:
            ledger.pending = tick
        run = str(inside(job.candidate(tick.number), job.root))
        _log.info("Tick %d: training in %s", tick.number, run, extra={"news": True})
        try:
            self._train(tick)
            event = self._judge(tick, run)
        except Exception as error:
            with job.editing() as ledger:
                if isinstance(error, InputError | NonFiniteError):  # It would only fail again.
                    ledger.pending = None
                else:
                    ledger.pending = tick.model_copy(update={"failed": True})
                ledger.history.append(self._failure(tick, ledger.champion, in_brief(error)))
            raise
        except BaseException:
            # Stopped in good order, as by Pause or Cancel, so this attempt says nothing against it.
            with job.editing() as ledger:
                if ledger.pending:
                    ledger.pending = tick.model_copy(update={"attempts": tick.attempts - 1})
            raise
        self._host.announce(event.event, job.describe(event))
        if self._rules.keep_runs:
            job.prune(self._rules.keep_runs)
        return event

    def _train(self, tick: Tick) -> None:
        config = load_config(tick.config)
        run_dir = self._job.candidate(tick.number)
        start = self._job.champion(tick.start) if tick.start else None
        try:
            with open_run(
                config, run_dir, start, use_stored_data=True, cluster=self._cluster
            ) as run:
                if start and config.evaluation.stated_holdout:
                    _warn_of_numbered_problems(run)
                if not run.is_over:
                    self._host.train(run, f"{self._job.root.name}-candidate-{tick.number}", start)
        except StartingWeightsError as error:
            raise InputError(
                f"the weights of the champion do not fit this run: {error.reason}, or turn "
                "from_champion off (--no-from-champion)"
            ) from None

    def _judge(self, tick: Tick, run: str) -> Event:
        """Promote or reject the trained candidate. `run` is its folder, relative to the job's."""
        job = self._job
        history = History.of(job.candidate(tick.number))
        compare = self._compare if history.final_evaluation else self._compare_estimates
        while True:
            champion = job.read().champion
            comparison = compare(history, job.champion(champion) if champion else None)
            if comparison.promotes:
                job.copy_out(tick.number)
            with job.editing() as ledger:
                # After a rollback in the meantime, the loop compares with the restored champion.
                if ledger.champion == champion:
                    event = Event(
                        event="promoted" if comparison.promotes else "rejected",
                        tick=tick.number,
                        champion=tick.number if comparison.promotes else champion,
                        run=run,
                        inputs=tick.inputs,
                        data=history.data.digests,
                        verdict=comparison,
                    )
                    ledger.history.append(event)
                    ledger.pending = None
                    return event

    def _compare(self, candidate: History, champion: Place | None) -> Comparison:
        """Compare the candidate with the champion, or else with its baseline if it has one.

        The candidate's scores are those of the evaluation that ended its run.
        """
        assert candidate.final_evaluation
        settings = candidate.config.evaluation
        confidence = self._rules.confidence
        results = candidate.storage.fetch(candidate.final_evaluation.results)
        if champion:
            root = candidate.storage.root
            count = len(read_scores(results))
            with open_evaluation(root, count, rival=champion, cluster=self._cluster) as evaluation:
                summary = self._host.evaluate(evaluation)
                assert summary["results"]
                storage, champion_results = file_at(summary["results"])
                return compare_by(settings, results, storage.fetch(champion_results), confidence)

        if "baseline" not in candidate.verdict.compared_with:
            return compare_by(settings, results, None, confidence)
        # At least as sure as the candidate's own verdict, so that the two cannot disagree.
        comparison = compare_with_baseline(candidate, max(confidence, _CONFIDENCE_OF_A_VERDICT))
        changes: dict[str, object] = {"against": "baseline"}
        if candidate.verdict.compared_with["baseline"]["result"] != "better":
            changes["lower_bound"] = min(comparison.lower_bound or 0, 0)
        return comparison.model_copy(update=changes)

    def _compare_estimates(self, history: History, champion: Place | None) -> Comparison:
        """Compare a candidate that has no environment with the champion, or else with the log."""
        candidate = EstimatedCandidate(history, self._rules.confidence)
        if not champion or not candidate.is_trusted:
            return candidate.against_log()
        root = history.storage.root
        with open_evaluation(root, rival=champion) as estimation:
            return candidate.against_champion(self._host.evaluate(estimation))


def _pending_config(settings: Mapping[str, Any]) -> Config:
    """Load the config of a tick that has begun. If it is invalid now, training will say so."""
    try:
        return load_config(settings)
    except InputError:
        return stored_config(settings)


def _warn_of_numbered_problems(run: Run) -> None:
    assert run.training_problems is not None
    first_problem = ProblemTable(run.path(run.training_problems))[0]
    if not any(is_id(column) for column in first_problem.row):
        _log.warning(
            "The problems have no `id`, so they are held out by position. If rows are removed or "
            "reordered, the champion has trained on some that are now held out. Add an `id` column."
        )
