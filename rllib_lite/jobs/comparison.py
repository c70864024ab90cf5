"""Whether a candidate beats the champion: a paired, one-sided t-test."""

from pathlib import Path
from typing import Literal

import numpy as np

from rllib_lite.base.intervals import mean_interval
from rllib_lite.config.sections.evaluation import EvaluationConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.pipeline.verdict.pairing import paired, read_scores
from rllib_lite.storage.records import Record


class Comparison(Record):
    episodes: int
    confidence: float
    against: Literal["champion", "baseline"] = "champion"
    """A job's first candidate is compared with `evaluation.baseline`, if there is one."""
    figure: str = "return"
    """What was compared. The two means below are of this."""
    lower_is_better: bool = False
    candidate_return: float
    champion_return: float | None = None
    lower_bound: float | None = None
    """The least that the candidate gains on the champion, on average."""

    @property
    def promotes(self) -> bool:
        return self.lower_bound is None or self.lower_bound > 0


def compare_by(
    settings: EvaluationConfig, candidate: Path, champion: Path | None, confidence: float
) -> Comparison:
    """The results are of the same episodes, in the same order."""
    sign, figure = -1 if settings.lower_is_better else 1, settings.best_by
    theirs = sign * read_scores(champion, figure) if champion else None
    ours = sign * read_scores(candidate, figure)
    if np.isnan(ours).all() and (theirs is None or np.isnan(theirs).all()):
        raise InputError(f"evaluation.best_by is {figure}, which no episode has; give another")
    found = compare(ours, theirs, confidence, figure)
    means = {
        name: sign * mean
        for name in ("candidate_return", "champion_return")
        if (mean := getattr(found, name)) is not None
    }
    return found.model_copy(update={"figure": figure, "lower_is_better": sign < 0, **means})


def compare(
    candidate: np.ndarray, champion: np.ndarray | None, confidence: float, figure: str = "return"
) -> Comparison:
    """The returns are of the same episodes, in the same order."""
    if champion is None:
        mean, count = np.nanmean(candidate), int(np.isfinite(candidate).sum())
        return Comparison(episodes=count, confidence=confidence, candidate_return=mean)
    candidate, champion = paired(candidate, champion, figure)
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
