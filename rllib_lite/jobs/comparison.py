"""Whether a candidate beats the champion: a paired, one-sided t-test."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from rllib_lite.config.evaluation import EvaluationConfig
from rllib_lite.errors import InputError, RunError
from rllib_lite.intervals import mean_interval
from rllib_lite.storage.records import Record


class Comparison(Record):
    episodes: int
    confidence: float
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


def read_returns(results: Path, figure: str = "return") -> np.ndarray:
    """The returns or another figure of an evaluation's episodes, with NaN where one has none."""
    if figure not in (table := pq.ParquetFile(results).read()).column_names:
        return np.full(len(table), np.nan)
    values = table[figure].to_numpy().astype(float)
    if figure == "success":  # As in the success rate, an episode that does not say has failed.
        values[np.isnan(values) & table["return"].is_valid().to_numpy()] = 0
    if "sample" in table.column_names:  # A problem counts once, with the mean of its samples.
        each = np.ma.masked_invalid(values).reshape(-1, table["sample"].to_numpy().max() + 1)
        return each.mean(1).filled(np.nan)
    return values


def compare_by(
    settings: EvaluationConfig, candidate: Path, champion: Path | None, confidence: float
) -> Comparison:
    """The results are of the same episodes, in the same order."""
    sign, figure = -1 if settings.lower_is_better else 1, settings.best_by
    theirs = sign * read_returns(champion, figure) if champion else None
    ours = sign * read_returns(candidate, figure)
    if np.isnan(ours).all() and (theirs is None or np.isnan(theirs).all()):
        raise InputError(f"evaluation.best_by is {figure}, which no episode has; give another")
    if theirs is not None and figure != "return":  # Lacking it is the worst, on either side.
        theirs = np.where(np.isnan(theirs), np.nanmin([ours, theirs]), theirs)
    found = compare(ours, theirs, confidence)
    means = {
        name: sign * mean
        for name in ("candidate_return", "champion_return")
        if (mean := getattr(found, name)) is not None
    }
    return found.model_copy(update={"figure": figure, "lower_is_better": sign < 0, **means})


def compare(candidate: np.ndarray, champion: np.ndarray | None, confidence: float) -> Comparison:
    """The returns are of the same episodes, in the same order."""
    if champion is None:
        mean, count = np.nanmean(candidate), int(np.isfinite(candidate).sum())
        return Comparison(episodes=count, confidence=confidence, candidate_return=mean)
    # Or else a candidate would gain by spoiling the episodes that it is bad at.
    candidate = np.where(np.isnan(candidate), np.nanmin([candidate, champion]), candidate)
    both = np.isfinite(champion)
    interval = mean_interval((candidate - champion)[both], 2 * confidence - 1)
    if interval is None:
        raise RunError(
            f"the champion has only {both.sum()} scored episodes; hold out more problems"
        )
    return Comparison(
        episodes=int(both.sum()),
        confidence=confidence,
        candidate_return=candidate[both].mean(),
        champion_return=champion[both].mean(),
        lower_bound=interval[0],
    )
