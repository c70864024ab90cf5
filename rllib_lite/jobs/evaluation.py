"""Evaluating a stored run, which may still be training in another process."""

import contextlib
import dataclasses
import logging
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import (
    DamagedFileError,
    InputError,
    RunError,
    StartingWeightsError,
    in_brief,
    redacting_errors,
)
from rllib_lite.pipeline.checks.limits import RESULT_BYTES, WORKER_BYTES, check_total
from rllib_lite.pipeline.checks.trial import Trial, look_at_environment
from rllib_lite.pipeline.datasets import import_problems, warn_of_overlap
from rllib_lite.pipeline.dependencies import Dependencies, in_words
from rllib_lite.pipeline.evaluation import Plan, Scorer
from rllib_lite.pipeline.verdict.baseline import baseline_code, rule_digest, rule_of
from rllib_lite.pipeline.verdict.ending import sound_weights
from rllib_lite.pipeline.verdict.judge import Judge, Reference, references_for
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage, storage_at
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import EVALUATIONS
from rllib_lite.storage.places import Location, Place
from rllib_lite.storage.records import EvaluationSummary, File
from rllib_lite.storage.retention.pins import checkpoint_choice
from rllib_lite.storage.state_files import PolicySpec, read_policy_spec
from rllib_lite.tables.data_set import DataSet
from rllib_lite.user_code.modules import Code
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.provisioning import Workers

_log = logging.getLogger(__name__)
_EPISODES = 100


class EvaluationJob:
    """One checkpoint's evaluation, ready to be played. No dataclass, which Prefect would walk."""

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
    ) -> None:
        self._judge = judge
        self._references = references
        self.config, self.workers, self.iteration = config, workers, iteration
        self._storage, self._scorer, self._plan = storage, scorer, plan
        self._video: str | None = None

    def score(self) -> EvaluationSummary:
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

        storage, plan, problems = self._storage, self._plan, self._scorer.problems
        table = ProblemTable(storage.fetch(problems.file)) if problems else None
        episode = evaluation_episode(self.config.seed, table, plan.numbers[0])
        draw = partial(
            agent_for(self.config).policies.film,
            read_weights(storage, plan.weights),
            factory,
            episode,
        )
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
    *,
    rival: Place | None = None,
    cluster: Provider | None = None,
) -> Iterator[EvaluationJob]:
    """Check the request and read its problems, before anything slow starts.

    With `rival`, that run's last weights play this run's episodes.
    """
    if episodes is not None and problems is not None:
        raise InputError(
            "both episodes and problems are given; each problem plays once, so give one"
        )
    for name, value, least in (
        ("episodes", episodes, 1),
        ("workers", workers, 0),
        ("samples", samples, 1),
    ):
        if value is not None and value < least:
            raise InputError(f"{name} is {value}; give {least} or more")
    history = History.of(run_dir)
    player = History.of(rival) if rival else history
    played = player.checkpoint(checkpoint_choice(checkpoint, best))
    config = _config(history.config, problems, samples)
    sizes = {f"episodes is {episodes or 0:,}": (episodes or 0) * RESULT_BYTES}
    sizes[f"samples is {samples or 0:,}"] = (samples or 0) * (episodes or _EPISODES) * RESULT_BYTES
    check_total(config, sizes | {f"workers is {workers or 0:,}": (workers or 0) * WORKER_BYTES})
    if player.config.env.action_mask and not config.env.action_mask:
        raise InputError("the champion needs env.action_mask; set it, or give the job another name")
    with redacting_errors(), contextlib.ExitStack() as stack:
        dependencies = Dependencies.of(config)
        trial = look_at_environment(config)
        if not rival:
            _warn_of_changes(history, dependencies)
        # A copy, because a live run deletes its older checkpoints.
        own = f"{EVALUATIONS}/.{secrets.token_hex(8)}"
        storage = _writable(history.storage, own)
        stack.callback(storage.remove, own)
        weights = storage.write(f"{own}/weights", player.storage.read(played.weights), flush=False)
        _check_fit(player, read_policy_spec(storage.fetch(weights)), trial, rival)
        chosen, training = history.data.evaluation, history.data.training
        if problems is not None:
            data_set = DataSet.find(str(problems), "problems", encoding)
            (chosen,) = import_problems(storage, data_set, f"{own}/problems")
            if training and not history.storage.damage(training.file):
                warn_of_overlap(history.storage.fetch(training.file), storage.fetch(chosen.file))
        elif chosen and storage is not history.storage:
            copy = partial(shutil.copyfile, history.storage.fetch(chosen.file))
            chosen = chosen.model_copy(update={"file": storage.write(f"{own}/problems", copy)})
        evaluators = config.rollout.workers if workers is None else workers
        team = Workers(
            config,
            storage,
            trial.factory,
            cluster,
            code=dependencies.modules | _code_of_baseline(config),
            evaluators=evaluators,
        )
        stack.callback(team.release)
        scorer = Scorer(team.evaluators, storage, chosen, config, history.inputs.judged_with)
        count = episodes or (chosen.count if chosen else _EPISODES)
        plan = scorer.plan(played.iteration, weights, count)
        # Never the name of one of the run's own evaluations, whose digests its journal holds.
        name = f"champion-{rival.name}.parquet" if rival else f"evaluate-{Path(plan.results).name}"
        plan = dataclasses.replace(plan, results=f"{EVALUATIONS}/{name}")
        judge = Judge(config, storage, scorer, dependencies.whole_fingerprint(history.storage))
        references = {} if rival else _references(history, config, storage, own)
        job = EvaluationJob(
            config, storage, team, scorer, played.iteration, plan, judge, references
        )
        if video:
            job.film(trial.factory.for_evaluation or trial.factory)
        yield job
        team.release(gently=True)


def _references(
    history: History, config: Config, storage: Storage, folder: str
) -> dict[str, Reference]:
    """What the run is compared with. If `storage` is another, weights are copied to `folder`."""

    def within_reach(weights: File | None, name: str) -> File | None:
        if weights is None or storage is history.storage:
            return weights
        return storage.write(f"{folder}/{name}", history.storage.read(weights), flush=False)

    baseline = history.inputs.baseline
    try:
        if baseline and baseline.weights:
            history.storage.fetch(baseline.weights)  # Raises if they are damaged.
            changes: dict[str, object] = {"weights": within_reach(baseline.weights, "baseline")}
            baseline = baseline.model_copy(update=changes)
        elif baseline and rule_of(config):
            baseline = baseline.model_copy(update={"digest": rule_digest(config)})
    except (InputError, DamagedFileError) as error:
        _log.warning("There is no comparison with the baseline: %s", in_brief(error))
        baseline = None
    return references_for(config, within_reach(sound_weights(history, 0), "start"), baseline)


def _code_of_baseline(config: Config) -> Code:
    try:
        return baseline_code(config)
    except InputError:  # The comparison with it is left out, with a warning.
        return {}


def _writable(storage: Storage, folder: str) -> Storage:
    """The run's own directory or, if that is read-only, a new one for the results."""
    try:
        storage.write(f"{folder}/weights", b"", flush=False)
    except RunError:
        storage = storage_at(tempfile.mkdtemp(prefix="rllib-lite-evaluation-"))
        _log.warning(
            "The run directory cannot be written to, so the results go to %s.", storage.root
        )
    return storage


def _check_fit(player: History, spec: PolicySpec, trial: Trial, rival: Place | None) -> None:
    try:
        agent_for(player.config).checks.check_start(spec, trial.traits)
    except StartingWeightsError as error:
        raise InputError(
            f"the policy of {player.storage.root} does not fit the environment as it is now: "
            + error.reason
            + ", or give the job another name" * bool(rival)
        ) from None


def _warn_of_changes(history: History, dependencies: Dependencies) -> None:
    changes = dependencies.changes_since(history)
    for kind, names in (("code", changes.code), ("data", changes.data)):
        if names:
            _log.warning(
                "%s changed since the run was trained. It is scored on the new %s.",
                in_words(names),
                kind,
            )


def _config(config: Config, problems: Location | None, samples: int | None) -> Config:
    # A KubeRay cluster is the training run's own: releasing it would pull it from under that run.
    changes: dict[str, object] = {"cluster": config.cluster.model_copy(update={"kuberay": None})}
    if problems is not None:
        changes["env"] = config.env.model_copy(update={"problems": str(problems)})
    if samples:
        changes["evaluation"] = config.evaluation.model_copy(update={"samples": samples})
    return config.model_copy(update=changes)
