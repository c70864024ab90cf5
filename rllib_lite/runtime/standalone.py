"""Evaluating a stored run, which may still be training in another process."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import TypedDict

from rllib_lite.config import Config, load_config
from rllib_lite.errors import InputError
from rllib_lite.problems.source import Source
from rllib_lite.runtime.crew import Crew
from rllib_lite.runtime.datasets import import_problems
from rllib_lite.runtime.evaluating import Plan, Played, score
from rllib_lite.runtime.files import EVALUATIONS, RunFiles
from rllib_lite.runtime.history import History
from rllib_lite.runtime.run import PathLike, find_environment

_EPISODES = 100


class EvaluationSummary(TypedDict):
    iteration: int
    episodes: int
    mean_return: float
    return_interval: list[float] | None
    success_rate: float | None
    results: str


class Assessment:
    """One checkpoint's evaluation, ready to be played. No dataclass, which Prefect would walk."""

    def __init__(
        self, config: Config, files: RunFiles, crew: Crew, iteration: int, plan: Plan
    ) -> None:
        self.config, self.files, self.crew = config, files, crew
        self.iteration, self.plan = iteration, plan
        self.played: Played = {}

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
        )


@contextlib.contextmanager
def open_assessment(
    run_dir: PathLike,
    episodes: int | None = None,
    problems: PathLike | None = None,
    best: bool = False,
    workers: int | None = None,
) -> Iterator[Assessment]:
    """Check the request and read its problems, before anything slow starts."""
    if episodes is not None and problems is not None:
        raise InputError(
            "both episodes and problems are given; each problem plays once, so give one"
        )
    for name, value, least in (("episodes", episodes, 1), ("workers", workers, 0)):
        if value is not None and value < least:
            raise InputError(f"{name} is {value}; give {least} or more")
    history = History.of(run_dir)
    files, checkpoint = history.files, history.checkpoint(best=best)
    config = _config(history, problems, workers)
    crew = Crew(config, files, find_environment(config), learns=False)
    own = f"{EVALUATIONS}/.{secrets.token_hex(8)}"
    with contextlib.ExitStack() as stack:
        stack.callback(files.remove, own)
        # A copy, because a live run deletes its older checkpoints.
        weights = files.write(f"{own}/weights", files.read(checkpoint.state), flush=False)
        chosen = history.data.evaluation
        if problems is not None:
            source = Source.find(str(problems), "problems")
            (chosen,) = import_problems(files, source, f"{own}/problems")
        count = episodes or (chosen.count if chosen else _EPISODES)
        stack.callback(crew.release)
        plan = Plan.of(checkpoint.iteration, weights, count, chosen)
        yield Assessment(config, files, crew, checkpoint.iteration, plan)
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
