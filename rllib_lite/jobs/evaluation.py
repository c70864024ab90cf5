"""Evaluating a stored run, which may still be training in another process."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rllib_lite.agents import agent_for
from rllib_lite.cluster.providers import Provider
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.pipeline.datasets import import_problems
from rllib_lite.pipeline.evaluation import Plan, Scorer
from rllib_lite.pipeline.opening import PathLike
from rllib_lite.pipeline.trial import find_environment
from rllib_lite.problems.data_set import DataSet
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import EVALUATIONS
from rllib_lite.storage.records import EvaluationSummary
from rllib_lite.workers.provisioning import Workers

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
    ) -> None:
        self.config, self.workers, self.iteration = config, workers, iteration
        self._storage, self._scorer, self._plan = storage, scorer, plan
        self._video: str | None = None

    def score(self) -> EvaluationSummary:
        evaluation = self._scorer.score(self._plan)
        interval = evaluation.return_interval
        return EvaluationSummary(
            iteration=self.iteration,
            episodes=evaluation.episodes,
            mean_return=evaluation.mean_return,
            return_interval=list(interval) if interval else None,
            success_rate=evaluation.success_rate,
            results=str(self._storage.root / evaluation.results.path),
            video=self._video,
        )

    def film(self, factory: EnvFactory) -> None:
        """Record the plan's first episode, in this process."""
        # Imported here, since the flow's process otherwise does without torch.
        from rllib_lite.agents.evaluation import evaluation_episode
        from rllib_lite.storage.checkpoints import read_state

        storage, plan, problems = self._storage, self._plan, self._scorer.problems
        table = ProblemTable(storage.fetch(problems.file)) if problems else None
        episode = evaluation_episode(self.config.seed, table, plan.numbers[0])
        draw = partial(
            agent_for(self.config).film, read_state(storage, plan.weights), factory, episode
        )
        gif = storage.write(plan.results.removesuffix(".parquet") + ".gif", draw)
        self._video = str(storage.root / gif.path)


@contextlib.contextmanager
def open_evaluation(
    run_dir: PathLike,
    episodes: int | None = None,
    problems: PathLike | None = None,
    best: bool = False,
    workers: int | None = None,
    video: bool = False,
    *,
    rival: Path | None = None,
    cluster: Provider | None = None,
) -> Iterator[EvaluationJob]:
    """Check the request and read its problems, before anything slow starts.

    With `rival`, that run's last weights play this run's episodes.
    """
    if episodes is not None and problems is not None:
        raise InputError(
            "both episodes and problems are given; each problem plays once, so give one"
        )
    for name, value, least in (("episodes", episodes, 1), ("workers", workers, 0)):
        if value is not None and value < least:
            raise InputError(f"{name} is {value}; give {least} or more")
    history = History.of(run_dir)
    storage, player = history.storage, History.of(rival) if rival else history
    checkpoint = player.checkpoint(best=best)
    config = _config(history.config, problems, workers)
    factory = find_environment(config)
    own = f"{EVALUATIONS}/.{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        stack.callback(storage.remove, own)
        # A copy, because a live run deletes its older checkpoints.
        weights = storage.write(
            f"{own}/weights", player.storage.read(checkpoint.state), flush=False
        )
        chosen = history.data.evaluation
        if problems is not None:
            data_set = DataSet.find(str(problems), "problems")
            (chosen,) = import_problems(storage, data_set, f"{own}/problems")
        team = Workers(config, storage, factory, cluster, learns=False)
        stack.callback(team.release)
        scorer = Scorer(team.evaluators, storage, chosen)
        count = episodes or (chosen.count if chosen else _EPISODES)
        plan = scorer.plan(checkpoint.iteration, weights, count)
        if rival:
            plan = dataclasses.replace(plan, results=f"{EVALUATIONS}/champion-{rival.name}.parquet")
        job = EvaluationJob(config, storage, team, scorer, checkpoint.iteration, plan)
        if video:
            job.film(factory)
        yield job
        team.release(gently=True)


def _config(config: Config, problems: PathLike | None, workers: int | None) -> Config:
    # A KubeRay cluster is the training run's own: releasing it would pull it from under that run.
    changes: dict[str, object] = {"cluster": config.cluster.model_copy(update={"kuberay": None})}
    if problems is not None:
        changes["env"] = config.env.model_copy(update={"problems": str(problems)})
    if workers is not None:
        changes["rollout"] = config.rollout.model_copy(update={"workers": workers})
    return config.model_copy(update=changes)
