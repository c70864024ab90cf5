"""Successive halving: where a trial is compared with earlier ones, and whether it then goes on.

Such a place is a rung. This is the stopping rule of ASHA (Li et al., 2020), except that a trial's
rivals are the trials with lower numbers, and not those that happened to get there first.
"""

import math
from collections.abc import Sequence

from rllib_lite.config import Config

_REDUCTION = 3
"""One in so many trials passes a rung, and each rung is so many times as far as the one before."""
_RUNGS = 2


def rungs_of(config: Config) -> dict[int, int]:
    """The number of each rung, by its iteration. They are after a ninth and a third of the run.

    A run without periodic evaluations has none.
    """
    every = config.evaluation.every
    if not (every and config.can_evaluate):
        return {}
    rungs = {}
    for rung in range(_RUNGS):
        iteration = round(config.iterations / _REDUCTION ** (_RUNGS - rung))
        if every <= iteration:  # A periodic evaluation is near, so none has to be added.
            iteration = every * round(iteration / every)
        if 0 < iteration < config.iterations:
            rungs[iteration] = rung
    return rungs


def goes_on(score: float | None, earlier_scores: Sequence[float | None], sign: int) -> bool:
    """Whether `score` is in the best third of itself and the `earlier_scores` at its rung.

    A tie goes on, since with a sparse reward all trials begin alike. None is below any score.
    `sign` is 1 if a higher score is better, and otherwise -1.
    """
    rivals = [sign * rival for rival in earlier_scores if rival is not None]
    signed_score = -math.inf if score is None else sign * score
    ahead = sum(rival > signed_score for rival in rivals)
    places = math.ceil((len(earlier_scores) + 1) / _REDUCTION)
    return ahead < places
