"""Evaluating a stored run, which may still be training in another process.

`open_evaluation` checks a request and prepares an `EvaluationJob`, whose `score` plays the
episodes. The `evaluate` command uses it, and so does a retraining job to score its champion. A
policy that is to be scored from a log is passed on to `estimation.py`.
"""

import contextlib
import dataclasses
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rllib_lite.agents.stand_ins import Others, Reference
from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import (
    InputError,
    StartingWeightsError,
    redacting_errors,
)
from rllib_lite.jobs import scoring
from rllib_lite.jobs.comparison import CANDIDATE
from rllib_lite.jobs.estimation import open_estimation, other_log
from rllib_lite.pipeline.checks.limits import RESULT_BYTES, WORKER_BYTES, check_total
from rllib_lite.pipeline.checks.trial import Trial, look_at_environment
from rllib_lite.pipeline.datasets import import_problems, warn_of_overlap
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.evaluation import Plan, Scorer, references_for
from rllib_lite.pipeline.verdict.ending import sound_weights
from rllib_lite.pipeline.verdict.judge import Judge
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import EVALUATIONS
from rllib_lite.storage.places import Location, Place, place
from rllib_lite.storage.records import EvaluationSummary, ProblemSet
from rllib_lite.storage.retention.pins import checkpoint_choice
from rllib_lite.storage.state_files import PolicySpec, copy_weights, read_policy_spec
from rllib_lite.tables.data_set import DataSet
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.placement import COLLECTORS, Placement, choose_placement
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)
_DEFAULT_EPISODES = 100


class EvaluationJob:
    """The `ScoringJob` that plays a checkpoint's episodes in the environment."""

    def __init__(
        self,
        config: Config,
        storage: Storage,
        workers: Workers,
        scorer: Scorer,
        iteration: int,
        plan: Plan,
        judge: Judge,
        references: dict[str, Reference],
        owner: str,
    ) -> None:
        self.config = config
        self.owner = owner
        self.workers = workers
        self.iteration = iteration
        self._storage = storage
        self._scorer = scorer
        self._plan = plan
        self._judge = judge
        self._references = references
        self._video: str | None = None

    def score(self) -> EvaluationSummary:
        """Play the episodes, and compare the policy with its references, such as the baseline."""
        evaluation = self._scorer.score(self._plan)
        for notice in evaluation.notices.values():
            _log.warning("%s", notice)
        verdict = self._judge.verdict(
            self._plan, evaluation, self._references, needs_baseline=False
        )
        interval = evaluation.return_interval
        return EvaluationSummary(
            iteration=self.iteration,
            episodes=evaluation.episodes,
            mean_return=evaluation.mean_return,
            return_interval=list(interval) if interval else None,
            success_rate=evaluation.success_rate,
            info=evaluation.info,
            failed_episodes=evaluation.failed_episodes,
            estimate=None,
            compared_with=verdict.compared_with,
            compared_by=verdict.figure,
            results=str(self._storage.root / evaluation.results.path),
            video=self._video,
        )

    def film(self, factory: EnvFactory) -> None:
        """Record the plan's first episode, in this process."""
        # Imported here, since the flow's process otherwise does without torch.
        from rllib_lite.agents.evaluation import evaluation_episode
        from rllib_lite.storage.checkpoints import read_weights

        storage = self._storage
        plan = self._plan
        problems = self._scorer.problems
        table = ProblemTable(storage.fetch(problems.file)) if problems else None
        episode = evaluation_episode(self.config.seed, table, plan.numbers[0])
        others = Others(partial(read_weights, storage), plan.weights)
        draw = partial(agent_for(self.config).policies.film, others, factory, episode)
        gif = storage.write(plan.results.removesuffix(".parquet") + ".gif", draw)
        self._video = str(storage.root / gif.path)


@contextlib.contextmanager
def open_evaluation(
    run_dir: Location,
    episodes: int | None = None,
    problems: Location | None = None,
    best: bool = False,
    workers: int | None = None,
    video: bool = False,
    encoding: str | None = None,
    samples: int | None = None,
    checkpoint: str | int | None = None,
    data: Location | None = None,
    columns: Mapping[str, Any] | str | None = None,
    *,
    rival: Place | None = None,
    cluster: Provider | None = None,
) -> Iterator[scoring.ScoringJob]:
    """Check the request and read its problems, before anything slow starts.

    Args:
        run_dir: The run to evaluate.
        episodes: How many to play. By default all held-out problems, or else 100.
        problems: A data set to play instead, each problem once.
        best: Short for `checkpoint="best"`.
        workers: The number of Ray workers. By default as in training, and 0 needs no Ray.
        video: Whether to save a GIF of the first episode.
        encoding: The text encoding of `problems` or `data`.
        samples: How often to sample each problem, for pass@k.
        checkpoint: "first", "best", "last" or an iteration. By default the last.
        data: A log to estimate the policy from, in place of playing it.
        columns: The `offline.columns` of `data`, also as YAML. By default those of the run.
        rival: A retraining job's champion, whose weights then play this run's episodes. If
            the run is competitive, they play them against its last weights.
        cluster: A cluster that the caller already has, to run the workers on.
    """
    _check_arguments(episodes, problems, workers, samples)
    history = History.of(run_dir)
    policy_run = History.of(rival) if rival else history
    played = policy_run.checkpoint(checkpoint_choice(checkpoint, best))
    named = None if rival else place(run_dir)
    log = other_log(history.config, data, columns, encoding)
    if log or history.config.can_estimate:
        unused = {"episodes": episodes, "problems": problems, "samples": samples, "video": video}
        for name, value in unused.items():
            if value:
                raise InputError(f"{name} does not apply to an estimate from a log; leave it out")
        with open_estimation(history, policy_run, played, log, named) as estimation:
            yield estimation
        return

    config = _evaluation_config(history.config, problems, samples)
    _check_memory(config, episodes, workers, samples)
    if policy_run.config.env.action_mask and not config.env.action_mask:
        raise InputError("the champion needs env.action_mask; set it, or give the job another name")

    with redacting_errors(), contextlib.ExitStack() as stack:
        dependencies = Dependencies.of(config)
        trial = look_at_environment(config)
        if not rival:
            _warn_of_changes(history, dependencies)

        scratch = f"{EVALUATIONS}/.{secrets.token_hex(8)}"
        storage = scoring.writable(history.storage, scratch)
        stack.callback(storage.remove, scratch)
        # The weights are copied, because a live run deletes its older checkpoints.
        weights = copy_weights(policy_run.storage, played.weights, storage, f"{scratch}/weights")
        _check_fit(policy_run, read_policy_spec(storage.fetch(weights)), trial, rival)
        problem_set = _problems_to_play(history, storage, scratch, problems, encoding)

        team = Workers(
            config,
            storage,
            trial.factory,
            _placement(config, history, workers),
            cluster,
            code=dependencies.modules | scoring.code_of_baseline(config),
            has_learner=False,
        )
        stack.callback(team.release)
        scorer = Scorer(
            team.evaluators,
            storage,
            problem_set,
            config,
            history.inputs.judged_with,
            history.data.training_count,
        )
        default_count = problem_set.count if problem_set else _DEFAULT_EPISODES
        plan = scorer.plan(played.iteration, weights, episodes or default_count)
        # Never the name of one of the run's own evaluations, whose digests its journal holds.
        name = f"champion-{rival.name}.parquet" if rival else f"evaluate-{Path(plan.results).name}"
        plan = dataclasses.replace(plan, results=f"{EVALUATIONS}/{name}")

        judge = Judge(config, storage, scorer, dependencies.whole_fingerprint(history.storage))
        references = {} if rival else _references(history, config, storage, scratch)
        opponents = dict(references)
        if rival:
            last_weights = history.checkpoint().weights
            candidate = scoring.within(storage, history, last_weights, f"{scratch}/own")
            plan = dataclasses.replace(plan, own_weights=candidate)
            opponents = {CANDIDATE: Reference(candidate.digest, candidate)}
        if config.is_competitive:
            plan = dataclasses.replace(plan, opponents=opponents)
        if played.iteration == 0:
            references.pop("start", None)  # These are the first weights.
        owner = scoring.owner_of(policy_run.storage.root, named)
        job = EvaluationJob(
            config, storage, team, scorer, played.iteration, plan, judge, references, owner
        )
        if video:
            job.film(trial.factory.for_evaluation or trial.factory)
        yield job
        team.release(gently=True)


def _placement(config: Config, history: History, workers: int | None) -> Placement:
    """Where the episodes are played: on as many `workers`, or else as the run's last were."""
    if workers is None and config.rollout.workers != "auto":
        workers = config.rollout.workers
    if workers is not None:
        return Placement(workers, 0, f"workers is {workers}")
    progress = history.progress()
    collectors = int(progress.resolved.get(COLLECTORS, 1)) if progress else 1
    placement = choose_placement(config, kept_collectors=collectors)
    return placement._replace(learners=0, is_estimate=True)


def _check_arguments(
    episodes: int | None, problems: Location | None, workers: int | None, samples: int | None
) -> None:
    if episodes is not None and problems is not None:
        raise InputError(
            "both episodes and problems are given; each problem plays once, so give one"
        )
    for name, value, minimum in (
        ("episodes", episodes, 1),
        ("workers", workers, 0),
        ("samples", samples, 1),
    ):
        if value is not None and value < minimum:
            raise InputError(f"{name} is {value}; give {minimum} or more")


def _check_memory(
    config: Config, episodes: int | None, workers: int | None, samples: int | None
) -> None:
    """Refuse counts whose results or worker processes would not fit in memory."""
    episodes = episodes or 0
    workers = workers or 0
    samples = samples or 0
    bytes_by_cause = {
        f"episodes is {episodes:,}": episodes * RESULT_BYTES,
        f"samples is {samples:,}": samples * (episodes or _DEFAULT_EPISODES) * RESULT_BYTES,
        f"workers is {workers:,}": workers * WORKER_BYTES,
    }
    check_total(config, bytes_by_cause)


def _problems_to_play(
    history: History,
    storage: Storage,
    scratch: str,
    problems: Location | None,
    encoding: str | None,
) -> ProblemSet | None:
    """The user's `problems`, or else the run's evaluation problems, as a file in `storage`."""
    if problems is not None:
        data_set = DataSet.find(str(problems), "problems", encoding)
        (imported,) = import_problems(storage, data_set, f"{scratch}/problems")
        training = history.data.training
        if training and history.metrics() and not history.storage.damage(training.file):
            warn_of_overlap(history.storage.fetch(training.file), storage.fetch(imported.file))
        return imported

    held_out = history.data.evaluation
    if not held_out or storage is history.storage:
        return held_out
    copy = partial(shutil.copyfile, history.storage.fetch(held_out.file))
    return held_out.model_copy(update={"file": storage.write(f"{scratch}/problems", copy)})


def _references(
    history: History, config: Config, storage: Storage, folder: str
) -> dict[str, Reference]:
    """The policies that the run is compared with, by name.

    If `storage` is not the run's own, their weights are copied to `folder` in it.
    """
    first_weights = sound_weights(history, 0)
    if first_weights:
        first_weights = scoring.within(storage, history, first_weights, f"{folder}/start")
    baseline = scoring.stored_baseline(history, storage, folder)
    return references_for(config, first_weights, baseline)


def _check_fit(policy_run: History, spec: PolicySpec, trial: Trial, rival: Place | None) -> None:
    """Refuse a policy that does not fit the environment as it is now."""
    try:
        agent_for(policy_run.config).checks.check_start(spec, trial.traits)
    except StartingWeightsError as error:
        message = (
            f"the policy of {policy_run.storage.root} does not fit the environment as it is now: "
            f"{error.reason}"
        )
        if rival:
            message += ", or give the job another name"
        raise InputError(message) from None


def _warn_of_changes(history: History, dependencies: Dependencies) -> None:
    changes = dependencies.changes_since(history)
    for kind, names in (("code", changes.code), ("data", changes.data)):
        if names:
            _log.warning(
                "%s changed since the run was trained. It is scored on the new %s.",
                in_words(names),
                kind,
            )


def _evaluation_config(config: Config, problems: Location | None, samples: int | None) -> Config:
    """The run's config, changed as this evaluation asks."""
    # A KubeRay cluster is the training run's own: releasing it would pull it from under that run.
    changes: dict[str, object] = {"cluster": config.cluster.model_copy(update={"kuberay": None})}
    if problems is not None:
        changes["env"] = config.env.model_copy(update={"problems": str(problems)})
    if samples:
        changes["evaluation"] = config.evaluation.model_copy(update={"samples": samples})
    return config.model_copy(update=changes)
