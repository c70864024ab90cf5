"""Statistics of scores: confidence intervals, the variation of group variances, and pass@k."""

import math

import numpy as np


def mean_interval(values: np.ndarray, confidence: float = 0.95) -> tuple[float, float] | None:
    """Student's two-sided interval for the mean of `values`. One value gives none."""
    if len(values) < 2:
        return None
    bound = t_bound(confidence, len(values) - 1)
    margin = bound * values.std(ddof=1) / math.sqrt(len(values))
    mean = values.mean()
    return float(mean - margin), float(mean + margin)


def t_bound(confidence: float, freedom: int) -> float:
    """The t with P(|T| < t) = `confidence`, for Student's T with `freedom` degrees of freedom."""
    # Imported here to keep SciPy out of a command's start-up. `scipy.stats` costs far more to load.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))


def variance_ratio(groups: int, total: float, squares: float) -> float:
    """The standard deviation of the groups' reward variances, divided by their mean.

    Args:
        groups: The number of groups.
        total: The sum of their variances. If it is zero, so is the result.
        squares: The sum of their squared variances.
    """
    if not total:
        return 0.0
    squared_ratio = groups * squares / total**2 - 1
    return float(max(squared_ratio, 0) ** 0.5)  # Rounding can take it just below zero.


def pass_at(k: int, tries: int, successes: int) -> float:
    """The chance that `k` samples drawn from the `tries` include a success (Chen et al., 2021)."""
    k = min(k, tries)
    return 1 - math.comb(tries - successes, k) / math.comb(tries, k)
