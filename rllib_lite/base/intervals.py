"""How far a mean can be trusted."""

import math

import numpy as np


def mean_interval(values: np.ndarray, confidence: float = 0.95) -> tuple[float, float] | None:
    """Student's two-sided interval for the mean of `values`. One value gives none."""
    if len(values) < 2:
        return None
    reach = t_bound(confidence, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - reach), float(values.mean() + reach)


def t_bound(confidence: float, freedom: int) -> float:
    """The t with P(|T| < t) = `confidence`, for Student's T with `freedom` degrees of freedom."""
    # Imported here to keep SciPy out of a command's start-up. `scipy.stats` costs far more to load.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + confidence) / 2))


def variance_ratio(groups: int, total: float, squares: float) -> float:
    """The standard deviation of the groups' variances over their mean, from their two sums."""
    return float(max(groups * squares / total**2 - 1, 0) ** 0.5) if total else 0.0


def pass_at(k: int, tries: int, successes: int) -> float:
    """The chance that `k` of the tries hold a success (Chen et al., 2021)."""
    k = min(k, tries)
    return 1 - math.comb(tries - successes, k) / math.comb(tries, k)
