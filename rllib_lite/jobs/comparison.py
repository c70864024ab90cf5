"""Whether a candidate beats the champion: a paired, one-sided t-test."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from rllib_lite.errors import RunError
from rllib_lite.intervals import mean_interval
from rllib_lite.storage.records import Record


class Comparison(Record):
    episodes: int
    confidence: float
    candidate_return: float
    champion_return: float | None = None
    lower_bound: float | None = None
    """The least that the candidate gains on the champion, on average."""

    @property
    def promotes(self) -> bool:
        return self.lower_bound is None or self.lower_bound > 0


def read_returns(results: Path) -> np.ndarray:
    """The returns of an evaluation's episodes, with NaN for one that was excluded."""
    return pq.ParquetFile(results).read(["return"])["return"].to_numpy().astype(float)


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
