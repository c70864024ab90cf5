"""The filter's second step: which groups to keep, given their scores.

The groups are ranked by score, and `filter.strategy` decides how many of the best are kept.
docs/filters.md describes each strategy.
"""

import math

import numpy as np

from rllib_lite.config.sections.filtering import RolloutFilterConfig
from rllib_lite.errors import InputError

# The verdicts on a group.
KEPT = "kept"
ZERO_SCORE = "zero_score"
RANKED_OUT = "ranked_out"

_SLACK = 1e-9
"""Allows for rounding: 0.29 * 100 is 28.999999999999996, and the user meant 29."""


def judge(scores: np.ndarray, config: RolloutFilterConfig) -> np.ndarray:
    """A verdict for each score. Scores come in the order of their ids, so ties go to the lower."""
    if config.lower_ratio is not None:  # This setting overrides the others.
        config = RolloutFilterConfig(
            ratio=config.lower_ratio, filter_type="smallest", include_zero=False
        )
    eligible = np.arange(len(scores)) if config.include_zero else np.flatnonzero(scores)
    sign = 1 if config.filter_type == "largest" else -1
    best_first = eligible[np.argsort(-sign * scores[eligible], kind="stable")]

    verdicts = np.full(len(scores), ZERO_SCORE, object)
    if len(best_first):
        count = _count_to_keep(scores[best_first], sign, config)
        verdicts[best_first] = RANKED_OUT
        verdicts[best_first[:count]] = KEPT
    return verdicts


def _count_to_keep(ranked: np.ndarray, sign: int, config: RolloutFilterConfig) -> int:
    """How many of the `ranked` scores, best first, are kept. `sign` is -1 if small is best."""
    share = config.ratio
    best = ranked[0]
    match config.strategy:
        case "ratio":
            return max(1, math.floor(share * len(ranked) + _SLACK))
        case "top_k":
            return config.k or 0
        case "top_p":
            _refuse_negative(ranked.min(), config)
            return _shortest_prefix(ranked, share)
        case "top_p_softmax":
            return _shortest_prefix(np.exp(sign * (ranked - best)), share)
        case "min_p":
            _refuse_negative(best, config)
            if sign > 0:
                is_near_best = ranked >= share * best * (1 - _SLACK)
            else:
                is_near_best = share * ranked <= best * (1 + _SLACK)
            return int(np.sum(is_near_best))


def _shortest_prefix(weights: np.ndarray, share: float) -> int:
    """The least number of leading `weights` that make up `share` of the sum of all."""
    cumulative = np.cumsum(weights)
    is_enough = cumulative >= share * cumulative[-1] * (1 - _SLACK)
    return int(np.argmax(is_enough)) + 1


def _refuse_negative(score: float, config: RolloutFilterConfig) -> None:
    if score < 0:
        raise InputError(
            f"filter.strategy {config.strategy} takes shares of scores, but a group scores "
            f"{score:g}; use top_p_softmax, ratio or top_k for negative scores"
        )
