"""Whether a retraining job's candidate beats its champion: a paired, one-sided t-test.

The two are compared on the same episodes, or without an environment in the same model of a log. In
a competitive game they play against each other.
"""

from pathlib import Path
from typing import Literal

import numpy as np

from rllib_lite.base.intervals import mean_interval
from rllib_lite.config.sections.evaluation import EvaluationConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.pipeline.verdict.pairing import head_to_head, paired, read_scores
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Record

CANDIDATE = "candidate"
"""What a champion's results call the candidate, if the two have played against each other."""
HEAD_TO_HEAD = "head-to-head return"
"""The metric of a comparison that goes by such games."""


class Comparison(Record):
    """The result of the test, as a job's history stores it."""

    episodes: int
    confidence: float
    against: Literal["champion", "baseline", "log"] = "champion"
    """A job's first candidate is compared with `evaluation.baseline`, if there is one. If it is
    estimated, it must beat the logging policy too."""
    figure: str = "return"
    """The metric that was compared. Despite their names, the two means below are of this metric."""
    lower_is_better: bool = False
    candidate_return: float | None
    """None if the log could not support an estimate."""
    champion_return: float | None = None
    lower_bound: float | None = None
    """The lower confidence bound of the candidate's mean gain. None if it had no opponent."""
    doubt: str | None = None
    """Why an estimate that the comparison needs is not to be trusted."""

    @property
    def promotes(self) -> bool:
        """Whether the candidate becomes the champion."""
        return not self.doubt and (self.lower_bound is None or self.lower_bound > 0)


def compare_by(
    settings: EvaluationConfig, candidate: Path, champion: Path | None, confidence: float
) -> Comparison:
    """Compare two evaluations by the metric `settings.best_by`.

    Args:
        settings: Names the metric, and says whether lower is better.
        candidate: The candidate's results file.
        champion: The champion's results for the same episodes in the same order, if there is one.
        confidence: The level of the one-sided test.
    """
    of_champion = head_to_head(champion, CANDIDATE) if champion else None
    if of_champion:
        return _of_games(of_champion.their_returns, of_champion.our_returns, confidence)
    metric = settings.best_by
    sign = -1 if settings.lower_is_better else 1  # `compare` takes higher for better.
    champion_scores = sign * read_scores(champion, metric) if champion else None
    candidate_scores = sign * read_scores(candidate, metric)
    champion_lacks_metric = champion_scores is None or np.isnan(champion_scores).all()
    if np.isnan(candidate_scores).all() and champion_lacks_metric:
        raise InputError(f"evaluation.best_by is {metric}, which no episode has; give another")

    comparison = compare(candidate_scores, champion_scores, confidence, metric)
    assert comparison.candidate_return is not None
    changes = {
        "figure": metric,
        "lower_is_better": sign < 0,
        "candidate_return": sign * comparison.candidate_return,
    }
    if comparison.champion_return is not None:
        changes["champion_return"] = sign * comparison.champion_return
    return comparison.model_copy(update=changes)


def compare_with_baseline(history: History, confidence: float) -> Comparison:
    """Compare the candidate of `history` with its baseline, as its verdict has done."""
    assert history.final_evaluation
    results = history.storage.fetch(history.final_evaluation.results)
    games = head_to_head(results, "baseline")
    if games:
        return _of_games(games.our_returns, games.their_returns, confidence)
    baseline_results = history.storage.fetch(history.verdict.results["baseline"])
    return compare_by(history.config.evaluation, results, baseline_results, confidence)


def _of_games(candidate: np.ndarray, opponent: np.ndarray, confidence: float) -> Comparison:
    return compare(candidate, opponent, confidence).model_copy(update={"figure": HEAD_TO_HEAD})


def compare(
    candidate: np.ndarray, champion: np.ndarray | None, confidence: float, figure: str = "return"
) -> Comparison:
    """Compare the scores of the same episodes, in the same order. Higher must be better.

    NaN marks an episode without a score. How that counts depends on `figure`, the metric's name:
    see `paired`.
    """
    if champion is None:
        scored = int(np.isfinite(candidate).sum())
        mean = np.nanmean(candidate)
        return Comparison(episodes=scored, confidence=confidence, candidate_return=mean)
    candidate, champion = paired(candidate, champion, figure)
    # The lower end of this two-sided interval is the one-sided bound at `confidence`.
    interval = mean_interval(candidate - champion, 2 * confidence - 1)
    if interval is None:
        raise RunError(
            f"the champion has only {len(champion)} scored episodes; hold out more problems"
        )
    return Comparison(
        episodes=len(champion),
        confidence=confidence,
        candidate_return=candidate.mean(),
        champion_return=champion.mean(),
        lower_bound=interval[0],
    )
