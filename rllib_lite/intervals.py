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
    """The t with P(|T| < t) = `confidence`. SciPy is too large a dependency for this alone.

    With T = sqrt(freedom) tan(angle), the angle's density is cos(angle) ** (freedom - 1), scaled.
    """
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 8193)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence, mass / mass[-1], angles[1:]))
