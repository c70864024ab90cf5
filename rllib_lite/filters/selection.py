"""Which groups to keep, given their scores."""

import math

import numpy as np

from rllib_lite.config.sections.filtering import RolloutFilterConfig
from rllib_lite.errors import InputError

KEPT, ZERO_SCORE, RANKED_OUT = "kept", "zero_score", "ranked_out"

# 0.29 * 100 is 28.999999999999996, and the user meant 29.
_SLACK = 1e-9


def judge(scores: np.ndarray, config: RolloutFilterConfig) -> np.ndarray:
    """A verdict for each score. Scores come in the order of their ids, so ties go to the lower."""
    if config.lower_ratio is not None:
        config = RolloutFilterConfig(
            ratio=config.lower_ratio, filter_type="smallest", include_zero=False
        )
    eligible = np.arange(len(scores)) if config.include_zero else np.flatnonzero(scores)
    sign = 1 if config.filter_type == "largest" else -1
    ranked = eligible[np.argsort(-sign * scores[eligible], kind="stable")]
    verdicts = np.full(len(scores), ZERO_SCORE, object)
    if len(ranked):
        verdicts[ranked] = RANKED_OUT
        verdicts[ranked[: _count(scores[ranked], sign, config)]] = KEPT
    return verdicts


def _count(ranked: np.ndarray, sign: int, config: RolloutFilterConfig) -> int:
    """How many of the `ranked` scores, best first, are kept."""
    share, best = config.ratio, ranked[0]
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
            near = ranked >= share * best * (1 - _SLACK)
            return int(np.sum(near if sign > 0 else share * ranked <= best * (1 + _SLACK)))


def _shortest_prefix(weights: np.ndarray, share: float) -> int:
    running = np.cumsum(weights)
    return int(np.argmax(running >= share * running[-1] * (1 - _SLACK))) + 1


def _refuse_negative(score: float, config: RolloutFilterConfig) -> None:
    if score < 0:
        raise InputError(
            f"filter.strategy {config.strategy} takes shares of scores, but a group scores "
            f"{score:g}; use top_p_softmax, ratio or top_k for negative scores"
        )
