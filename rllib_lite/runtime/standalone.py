"""Evaluating a stored run, which may still be training in another process."""

import secrets
from typing import TypedDict

from rllib_lite.config import load_config
from rllib_lite.runtime.crew import Crew
from rllib_lite.runtime.evaluating import score
from rllib_lite.runtime.files import EVALUATIONS, results_name
from rllib_lite.runtime.history import History
from rllib_lite.runtime.run import PathLike, find_environment


class EvaluationSummary(TypedDict):
    iteration: int
    episodes: int
    mean_return: float
    success_rate: float | None
    results: str


def evaluate_run(run_dir: PathLike, episodes: int, *, best: bool = False) -> EvaluationSummary:
    history = History.of(run_dir)
    files, checkpoint = history.files, history.checkpoint(best=best)
    config = load_config(history.config, "rollout.workers=0")
    # A copy, because a live run deletes its older checkpoints.
    weights = files.write(f"{EVALUATIONS}/.{secrets.token_hex(8)}", files.read(checkpoint.state))
    try:
        crew = Crew(config, files, find_environment(config), learns=False)
        name = results_name(checkpoint.iteration, f"{episodes}-episodes")
        try:
            evaluation = score(crew, files, weights, episodes, name)
        finally:
            crew.release(gently=True)
    finally:
        files.remove(weights.path)
    return EvaluationSummary(
        iteration=checkpoint.iteration,
        episodes=evaluation.episodes,
        mean_return=evaluation.mean_return,
        success_rate=evaluation.success_rate,
        results=str(files.root / evaluation.results.path),
    )
