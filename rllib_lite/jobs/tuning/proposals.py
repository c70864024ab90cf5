"""Asking Optuna's TPE sampler for the values of a trial.

No study is kept. Each proposal builds one from the results that it may see, with a seed of its own.
So it is a function of those results, and is the same after a kill.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from rllib_lite.base.seeds import derive_seed
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.space import Choices, Range, Space

_FEWEST_RESULTS = 6
"""With fewer results than this, the sampler proposes at random."""
_GUIDED_DRAWS = 3
_RANDOM_DRAWS = 200
"""A draw that repeats an earlier trial is replaced, first by the sampler and then at random."""


def results_seen_by(number: int) -> int:
    """How many of the first trials' results the proposal of trial `number` depends on.

    It is three quarters of those before it, so that the others can still be running beside it.
    """
    count = 3 * number // 4
    return count if count >= _FEWEST_RESULTS else 0


def propose(space: Space, earlier: Sequence[Trial], seed: int, sign: int) -> dict[str, Any] | None:
    """The values of the trial that follows the `earlier` ones. None if it finds no untried ones.

    Args:
        space: The range of each setting.
        earlier: All trials so far, of which the first `results_seen_by` must have ended.
        seed: The config's seed.
        sign: 1 if a higher score is better, and otherwise -1.
    """
    number = len(earlier)
    distributions = {key: _distribution(values) for key, values in space.items()}
    results = [
        _as_result(trial, space, distributions, sign)
        for trial in earlier[: results_seen_by(number)]
        # The user's own settings may lie outside the space.
        if all(trial.values[key] in values for key, values in space.items())
    ]
    tried = [trial.values for trial in earlier]
    with _quietly():
        for draw in range(_GUIDED_DRAWS + _RANDOM_DRAWS):
            draw_seed = derive_seed(seed, "proposal", number, draw) % 2**32
            sampler = optuna.samplers.TPESampler(n_startup_trials=1, seed=draw_seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            if draw < _GUIDED_DRAWS:
                study.add_trials(results)
            drawn = study.ask(distributions).params
            values = {key: _value_of(space[key], drawn[key]) for key in space}
            if values not in tried:
                return values
    return None


def _distribution(values: Range) -> BaseDistribution:
    if isinstance(values, Choices):  # By position, since Optuna takes no lists as values.
        return CategoricalDistribution(range(len(values.values)))
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), log=values.is_log)
    return FloatDistribution(values.low, values.high, log=values.is_log)


def _value_of(values: Range, drawn: Any) -> Any:
    return values.values[drawn] if isinstance(values, Choices) else values.rounded(drawn)


def _as_result(
    trial: Trial, space: Space, distributions: dict[str, BaseDistribution], sign: int
) -> FrozenTrial:
    """`trial` in Optuna's terms.

    The sampler ranks pruned trials below complete ones, by how far they came and then by their
    score. One that is pruned with no score ranks last, whereas a failed one would be ignored.
    """
    params = {}
    for key, values in space.items():
        value = trial.values[key]
        params[key] = values.values.index(value) if isinstance(values, Choices) else value
    if trial.status == "finished" and trial.score is not None:
        return optuna.create_trial(
            params=params, distributions=distributions, value=sign * trial.score
        )
    scores = {} if trial.score is None else {max(trial.rung_scores): sign * trial.score}
    return optuna.create_trial(
        params=params,
        distributions=distributions,
        state=TrialState.PRUNED,
        intermediate_values=scores,
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep Optuna from announcing each study. The caller may use Optuna too, so this is undone."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
