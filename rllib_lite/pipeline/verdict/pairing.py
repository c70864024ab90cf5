"""Comparing two policies that played the same episodes, by the differences episode by episode.

Pairing takes out the luck that both had, so it tells much smaller leads from noise.
"""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from rllib_lite.base.intervals import mean_interval
from rllib_lite.storage.records import Compared

FEWEST_EPISODES = 5
"""With fewer, two equal policies too often differ by the same amount in all of them."""
_ROUNDING = 1e-6
"""Rewards are stored with 7 digits, so scores that are closer than this share are the same."""


def read_scores(results: Path, figure: str = "return") -> np.ndarray:
    """One figure of each episode in an evaluation's results, with NaN where an episode has none.

    A problem that was played several times counts once, with the mean of its samples.
    """
    table = pq.ParquetFile(results).read()
    if figure in table.column_names:
        values = table[figure].to_numpy().astype(float)
    else:
        values = np.full(len(table), np.nan)
    if figure == "success":
        values = _successes(values, table["return"].to_numpy().astype(float))
    if "sample" not in table.column_names:
        return values
    samples = table["sample"].to_numpy().max() + 1
    by_problem = np.ma.masked_invalid(values).reshape(-1, samples)
    return by_problem.mean(1).filled(np.nan)


def _successes(reported: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Returns of 0 and 1 stand for success. Otherwise an episode that does not say has failed."""
    is_scored = ~np.isnan(returns)
    if np.isnan(reported).all() and np.isin(returns[is_scored], (0, 1)).all():
        return returns
    return np.where(np.isnan(reported) & is_scored, 0, reported)


def paired(
    ours: np.ndarray, theirs: np.ndarray, figure: str = "return"
) -> tuple[np.ndarray, np.ndarray]:
    """Both policies' scores on the episodes that count, with no NaN. Higher must be better.

    An episode that ours left without a score gets the worst that either had, or else a policy
    would gain by spoiling the episodes that it is bad at. One in which theirs has no return is left
    out. Another figure may come only with success, so lacking it is worse than any, on either side.
    """
    worst = np.nanmin([ours, theirs])
    if figure != "return":
        worst -= (np.nanmax([ours, theirs]) - worst) or abs(worst) or 1
        theirs = np.where(np.isnan(theirs), worst, theirs)
    ours = np.where(np.isnan(ours), worst, ours)
    counts = ~np.isnan(theirs)
    return ours[counts], theirs[counts]


def compare_scores(
    ours: np.ndarray, theirs: np.ndarray, figure: str = "return", lower_is_better: bool = False
) -> Compared:
    """Whether our policy is better than theirs, by Student's 95% interval for ours less theirs."""
    sign = -1 if lower_is_better else 1
    ours, theirs = (sign * own for own in paired(sign * ours, sign * theirs, figure))
    score = float(theirs.mean())
    if len(ours) < FEWEST_EPISODES:
        return Compared(score=score, difference_interval=None, result="unclear")

    is_same = np.isclose(ours, theirs, rtol=_ROUNDING, atol=0)
    differences = np.zeros(len(ours)) if is_same.all() else ours - theirs
    interval = mean_interval(differences)
    assert interval is not None
    low, high = interval
    compared = Compared(score=score, difference_interval=[low, high], result="unclear")
    if low > 0 or high < 0:
        compared["result"] = "better" if sign * low > 0 else "worse"
    return compared
