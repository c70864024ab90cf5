"""One tick of a retraining job: train a candidate, and promote it if it beats the champion."""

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
from rllib_lite.jobs.comparison import Comparison, compare_by
from rllib_lite.jobs.evaluation import EvaluationJob, open_evaluation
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

    def train(self, run: Run, name: str, start: Place | None) -> None: ...

    def evaluate(self, job: EvaluationJob) -> EvaluationSummary: ...

    def announce(self, event: str, payload: Mapping[str, object]) -> None: ...

    def close_dead_flow_run(self, dead: str | None) -> None: ...


def run_tick(config: Config, job: Job, rules: Promotion, host: TickHost) -> Event:
    """Work that a killed tick left is finished first."""
    check_comparable(config)
    with redacting_errors(), job.ticking():
        pending = job.read().pending
        configs = [config]
        if pending:
            configs.append(_pending_config(pending.config))
        with shared_cluster(job.storage, configs, code_for(configs)) as cluster:
            return _Retraining(job, rules, host, cluster).tick(config)


class _Retraining:
    def __init__(self, job: Job, rules: Promotion, host: TickHost, cluster: Provider) -> None:
        self._job, self._rules, self._host, self._cluster = job, rules, host, cluster

    def tick(self, config: Config) -> Event:
        try:
            dependencies = Dependencies.of(config)
        except InputError:  # Training is refused likewise, and the history then says why.
            dependencies = Dependencies({}, {}, [], {})
        code = digests_of(dependencies.modules) | baseline_digests(config)
        inputs = request_digest(config, data_digests(config), config.iterations, *code.items())
        left = self._left_to_finish(config)
        if left and left.inputs == inputs and (left.start == self._start() or not left.failed):
            return self._train_and_judge(left)
        if left and not left.failed:
            self._finish_if_possible(left)
        ledger = self._job.read()
        last = ledger.last_judged
        is_repeat = self._rules.skip_unchanged and last and last.inputs == inputs
        if last and is_repeat and self._has_same_files(last.tick, dependencies):
            reason = f"config, code and data are those of tick {last.tick}"
            return Event(event="skipped", tick=last.tick, champion=ledger.champion, reason=reason)
        number = self._job.free_tick(ledger)
        # A new seed, so that a job does not select its champions on the same episodes for ever.
        settings = config.given() | {"seed": config.seed + number - 1}
        tick = Tick(number=number, config=settings, start=self._start(), inputs=inputs)
        return self._train_and_judge(tick)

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

    def _left_to_finish(self, config: Config) -> Tick | None:
        """The tick that an earlier attempt began and did not judge, if it can go on."""
        left = self._job.read().pending
        if not left:
            return None
        self._host.close_dead_flow_run(left.flow_run_id)
        if left.attempts >= _MOST_ATTEMPTS:
            self._give_up(left, f"it has had {_MOST_ATTEMPTS} attempts")
            return None
        now = config.model_dump(mode="json")
        settings = with_placeholders_of(left.config, now)
        # Where it runs, and with what deadlines, may be just what has been corrected.
        settings |= {section: now[section] for section in ("cluster", "faults", "loggers")}
        changed = self._changed_under(left, _pending_config(settings))
        if changed:
            self._give_up(left, f"{in_words(changed)} changed before it was judged")
            return None
        return left.model_copy(update={"config": settings})

    def _changed_under(self, tick: Tick, config: Config) -> list[str]:
        """The user's files whose change keeps the candidate of `tick` from going on."""
        history = History(storage_at(self._job.candidate(tick.number)))
        if not history.has_begun:
            return []
        try:
            changes = Dependencies.of(config).changes_since(history)
        except InputError:  # Training it will say what is wrong.
            return []
        return changes.data + changes.code if history.ending else changes.data

    def _give_up(self, tick: Tick, reason: str) -> None:
        """Record that `tick` will never be judged. One that has failed is on record already."""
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
        return self._job.read().champion if self._rules.from_champion else None

    def _finish_if_possible(self, tick: Tick) -> None:
        try:
            self._train_and_judge(tick)
        except Exception as error:
            self._host.announce("failed", {"reason": redacted(str(error) or repr(error))})
            _log.warning("Tick %d could not be finished: %s", tick.number, in_brief(error))

    def _train_and_judge(self, tick: Tick) -> Event:
        job = self._job
        attempt = {"attempts": tick.attempts + 1, "failed": False}
        with job.editing() as ledger:
            update = attempt | {"flow_run_id": self._host.flow_run_id}
            ledger.pending = tick = tick.model_copy(update=update)
        run = str(inside(job.candidate(tick.number), job.root))
        _log.info("Tick %d: training in %s", tick.number, run, extra={"news": True})
        try:
            self._train(tick)
            event = self._judge(tick, run)
        except Exception as error:
            with job.editing() as ledger:
                hopeless = isinstance(error, InputError | NonFiniteError)
                ledger.pending = None if hopeless else tick.model_copy(update={"failed": True})
                ledger.history.append(self._failure(tick, ledger.champion, in_brief(error)))
            raise
        self._host.announce(event.event, job.describe(event))
        if self._rules.keep_runs:
            job.prune(self._rules.keep_runs)
        return event

    def _train(self, tick: Tick) -> None:
        config, run_dir = load_config(tick.config), self._job.candidate(tick.number)
        start = self._job.champion(tick.start) if tick.start else None
        try:
            with open_run(config, run_dir, start, own_data=True, cluster=self._cluster) as run:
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
        job, history = self._job, History.of(self._job.candidate(tick.number))
        while True:
            champion = job.read().champion
            comparison = self._compare(history, job.champion(champion) if champion else None)
            if comparison.promotes:
                job.copy_out(tick.number)
            with job.editing() as ledger:
                if ledger.champion == champion:  # Unless it was rolled back meanwhile.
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
        """The candidate's side is the evaluation that ended its run."""
        assert candidate.final_evaluation
        settings = candidate.config.evaluation
        confidence = self._rules.confidence
        ours = candidate.storage.fetch(candidate.final_evaluation.results)
        if champion:
            root = candidate.storage.root
            count = len(read_scores(ours))
            with open_evaluation(root, count, rival=champion, cluster=self._cluster) as evaluation:
                storage, results = file_at(self._host.evaluate(evaluation)["results"])
                return compare_by(settings, ours, storage.fetch(results), confidence)
        of_baseline = candidate.verdict.results.get("baseline")
        if not of_baseline:
            return compare_by(settings, ours, None, confidence)
        # At least as sure as the candidate's own verdict, so that the two cannot disagree.
        confidence = max(confidence, _CONFIDENCE_OF_A_VERDICT)
        comparison = compare_by(settings, ours, candidate.storage.fetch(of_baseline), confidence)
        changes: dict[str, object] = {"against": "baseline"}
        if candidate.verdict.compared_with["baseline"]["result"] != "better":
            changes["lower_bound"] = min(comparison.lower_bound or 0, 0)
        return comparison.model_copy(update=changes)


def _pending_config(settings: Mapping[str, Any]) -> Config:
    """The config of a tick that has begun. One that is refused now is so when it is trained."""
    try:
        return load_config(settings)
    except InputError:
        return stored_config(settings)


def _warn_of_numbered_problems(run: Run) -> None:
    assert run.training_problems is not None
    if not any(map(is_id, ProblemTable(run.path(run.training_problems))[0].row)):
        _log.warning(
            "The problems have no `id`, so they are held out by position. If rows are removed or "
            "reordered, the champion has trained on some that are now held out. Add an `id` column."
        )
