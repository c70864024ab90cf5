"""Comparing two policies that played the same episodes, by the differences episode by episode.

Pairing takes out the luck that both had, so it tells much smaller leads from noise.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from rllib_lite.agents import game_metrics
from rllib_lite.agents.chunks import INFO
from rllib_lite.base.intervals import mean_interval
from rllib_lite.storage.records import Compared

FEWEST_EPISODES = 5
"""The fewest episodes that give a result. With fewer, two equal policies too often differ by the
same amount in all of them."""
_ROUNDING = 1e-6
"""Rewards are stored with 7 digits, so scores that are closer than this share are the same."""


def read_scores(results: Path, metric: str = "return") -> np.ndarray:
    """Read one metric of each episode in an evaluation's results, with NaN where it is missing.

    A problem that was played several times counts once, with the mean of its samples.
    """
    table = pq.ParquetFile(results).read()
    if metric in table.column_names:
        values = table[metric].to_numpy().astype(float)
    else:
        values = np.full(len(table), np.nan)
    if metric == "success":
        values = _successes(values, table["return"].to_numpy().astype(float))
    if "sample" not in table.column_names:
        return values
    samples = table["sample"].to_numpy().max() + 1
    by_problem = np.ma.masked_invalid(values).reshape(-1, samples)
    return by_problem.mean(1).filled(np.nan)


class HeadToHead(NamedTuple):
    """For each episode, the mean returns of both sides in its games against one opponent."""

    our_returns: np.ndarray
    their_returns: np.ndarray


def head_to_head(results: Path, opponent: str) -> HeadToHead | None:
    """The returns against `opponent` in an evaluation's results, or None if it did not play."""
    our_metric = INFO + game_metrics.against(opponent, game_metrics.OUR_RETURN)
    our_returns = read_scores(results, our_metric)
    if np.isnan(our_returns).all():
        return None
    their_metric = INFO + game_metrics.against(opponent, game_metrics.OPPONENT_RETURN)
    return HeadToHead(our_returns, read_scores(results, their_metric))


def _successes(reported: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Each episode's success as 0 or 1, or NaN for one without a score.

    If no episode reports success, returns of 0 and 1 stand for it. Otherwise an episode that does
    not report it has failed.
    """
    is_scored = ~np.isnan(returns)
    if np.isnan(reported).all() and np.isin(returns[is_scored], (0, 1)).all():
        return returns
    return np.where(np.isnan(reported) & is_scored, 0, reported)


def paired(
    scores: np.ndarray, reference_scores: np.ndarray, metric: str = "return"
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of a policy and a reference on the episodes that count, with no NaN.

    Higher must be better. An episode that the policy left without a score gets the worst that
    either had, or else a policy would gain by spoiling the episodes that it is bad at. One in which
    the reference has no return is left out. Any other `metric` may be reported only on success, so
    lacking it is worse than any value, on either side.
    """
    worst = np.nanmin([scores, reference_scores])
    if metric != "return":
        # Go below every score by their range, or if that is zero by some other positive amount.
        score_range = np.nanmax([scores, reference_scores]) - worst
        worst -= score_range or abs(worst) or 1
        reference_scores = np.where(np.isnan(reference_scores), worst, reference_scores)
    scores = np.where(np.isnan(scores), worst, scores)
    is_counted = ~np.isnan(reference_scores)
    return scores[is_counted], reference_scores[is_counted]


def compare_scores(
    scores: np.ndarray,
    reference_scores: np.ndarray,
    metric: str = "return",
    lower_is_better: bool = False,
) -> Compared:
    """Decide whether a policy is better than a reference, by Student's 95% interval.

    The interval is that of the mean of `scores` minus `reference_scores`, which hold each episode's
    value of `metric`. The result is "unclear" if it includes zero, or if there are too few
    episodes.
    """
    sign = -1 if lower_is_better else 1
    # `paired` needs higher to be better, so the sign is flipped for it and then flipped back.
    signed_scores, signed_reference = paired(sign * scores, sign * reference_scores, metric)
    scores = sign * signed_scores
    reference_scores = sign * signed_reference
    reference_mean = float(reference_scores.mean())
    if len(scores) < FEWEST_EPISODES:
        return Compared(score=reference_mean, difference_interval=None, result="unclear")

    is_same = np.isclose(scores, reference_scores, rtol=_ROUNDING, atol=0)
    differences = np.zeros(len(scores)) if is_same.all() else scores - reference_scores
    interval = mean_interval(differences)
    assert interval is not None
    low, high = interval
    compared = Compared(score=reference_mean, difference_interval=[low, high], result="unclear")
    if low > 0 or high < 0:
        compared["result"] = "better" if sign * low > 0 else "worse"
    return compared
