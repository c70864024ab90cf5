"""Evaluating a stored run, which may still be training in another process."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypedDict

from rllib_lite.config import Config, load_config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.problems.source import Source
from rllib_lite.problems.table import ProblemTable
from rllib_lite.runtime.crew import Crew
from rllib_lite.runtime.datasets import import_problems
from rllib_lite.runtime.evaluating import Plan, Played, score
from rllib_lite.runtime.files import EVALUATIONS, RunFiles
from rllib_lite.runtime.history import History
from rllib_lite.runtime.run import PathLike
from rllib_lite.runtime.trial import find_environment

_EPISODES = 100


class EvaluationSummary(TypedDict):
    iteration: int
    episodes: int
    mean_return: float
    return_interval: list[float] | None
    success_rate: float | None
    results: str
    video: str | None


class Assessment:
    """One checkpoint's evaluation, ready to be played. No dataclass, which Prefect would walk."""

    def __init__(
        self, config: Config, files: RunFiles, crew: Crew, iteration: int, plan: Plan
    ) -> None:
        self.config, self.files, self.crew = config, files, crew
        self.iteration, self.plan = iteration, plan
        self.played: Played = {}
        self.video: str | None = None

    def score(self) -> EvaluationSummary:
        evaluation = score(self.crew, self.files, self.plan, self.played)
        interval = evaluation.return_interval
        return EvaluationSummary(
            iteration=self.iteration,
            episodes=evaluation.episodes,
            mean_return=evaluation.mean_return,
            return_interval=list(interval) if interval else None,
            success_rate=evaluation.success_rate,
            results=str(self.files.root / evaluation.results.path),
            video=self.video,
        )

    def film(self, factory: EnvFactory) -> None:
        """The plan's first episode, in this process."""
        # Imported here, since the flow's process otherwise does without torch.
        from rllib_lite.rollout.evaluation import evaluation_episode
        from rllib_lite.rollout.video import film
        from rllib_lite.runtime.checkpoints import read_policy

        files, plan = self.files, self.plan
        table = ProblemTable(files.verified(plan.problems.file)) if plan.problems else None
        episode = evaluation_episode(self.config.seed, table, plan.numbers[0])
        draw = partial(film, factory, read_policy(files, plan.weights), episode)
        gif = files.write(plan.results.removesuffix(".parquet") + ".gif", draw)
        self.video = str(files.root / gif.path)


@contextlib.contextmanager
def open_assessment(
    run_dir: PathLike,
    episodes: int | None = None,
    problems: PathLike | None = None,
    best: bool = False,
    workers: int | None = None,
    video: bool = False,
    rival: Path | None = None,
) -> Iterator[Assessment]:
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
    files, player = history.files, History.of(rival) if rival else history
    checkpoint = player.checkpoint(best=best)
    config = _config(history, problems, workers)
    if video and config.language:
        raise InputError("a text environment has no video; `rllib-lite show` prints transcripts")
    factory = find_environment(config)
    crew = Crew(config, files, factory, learns=False)
    own = f"{EVALUATIONS}/.{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove, own)
        # A copy, because a live run deletes its older checkpoints.
        weights = files.write(f"{own}/weights", player.files.read(checkpoint.state), flush=False)
        chosen = history.data.evaluation
        if problems is not None:
            source = Source.find(str(problems), "problems")
            (chosen,) = import_problems(files, source, f"{own}/problems")
        count = episodes or (chosen.count if chosen else _EPISODES)
        stack.callback(crew.release)
        plan = Plan.of(checkpoint.iteration, weights, count, chosen)
        if rival:
            plan = dataclasses.replace(plan, results=f"{EVALUATIONS}/champion-{rival.name}.parquet")
        assessment = Assessment(config, files, crew, checkpoint.iteration, plan)
        if video:
            assessment.film(factory)
        yield assessment
        crew.release(gently=True)


def _config(history: History, problems: PathLike | None, workers: int | None) -> Config:
    # A KubeRay cluster is the training run's own: releasing it would pull it from under that run.
    config = load_config(history.config, "cluster.kuberay=null")
    changes: dict[str, object] = {}
    if problems is not None:
        changes["env"] = config.env.model_copy(update={"problems": str(problems)})
    if workers is not None:
        changes["rollout"] = config.rollout.model_copy(update={"workers": workers})
    return config.model_copy(update=changes)
