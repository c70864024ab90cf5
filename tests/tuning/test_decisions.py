"""Which trials stop early, and what the confirmation concludes, on scores that are made up."""

from collections import Counter

import numpy as np
import pytest

from rllib_lite import load_config
from rllib_lite.jobs.tuning.confirmation import confirm
from rllib_lite.jobs.tuning.halving import goes_on, rungs_of
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.scores import Scores


@pytest.mark.parametrize(
    ("iterations", "every", "expected"),
    [(100, 10, {10: 0, 30: 1}), (18, 10, {2: 0, 6: 1}), (2, 1, {1: 1}), (1, 1, {}), (99, None, {})],
)
def test_rungs_are_after_a_ninth_and_a_third(iterations, every, expected):
    settings = {"env": {"id": "a"}, "iterations": iterations, "evaluation": {"every": every}}
    assert rungs_of(load_config(settings)) == expected


def test_the_best_third_goes_on_and_so_does_a_tie():
    earlier = [1, 2, 3, 4, 5]
    assert [goes_on(score, earlier, 1) for score in (3.9, 4, 6, None)] == [False, True, True, False]
    assert [goes_on(score, earlier, -1) for score in (2.1, 2, 0)] == [False, True, True]
    assert goes_on(-200, [-200] * 20, 1)
    assert goes_on(None, [], 1)


def confirmed(score_of, count=4, sign=1):
    """Confirm `count` finished trials. `score_of(number, seed)` gives `Scores`, or their mean."""

    def as_scores(given):
        if isinstance(given, Scores):
            return given
        return Scores(None if given is None else np.array([float(given)]))

    trials = [Trial(number=n, values={}, folder="", status="finished") for n in range(count)]

    def retrain(runs):
        return [as_scores(score_of(trial.number, seed)) for trial, seed in runs]

    return confirm(trials[0], trials, 0, sign, retrain)


def simulated_searches(effect):
    """The results of 1,000 searches. Each has 30 trials, of which half add `effect` to the score.

    A seed's luck has a part that all settings share, and a part of their own.
    """
    results = Counter()
    for search in range(1000):
        rng = np.random.default_rng(search)
        true_scores = effect * (np.arange(30) % 2)
        scores = true_scores[:, None] + rng.normal(size=8) + rng.normal(size=(30, 8))
        trials = [
            Trial(number=n, values={}, folder="", status="finished", score=scores[n, 0])
            for n in range(30)
        ]
        best_first = sorted(trials, key=lambda trial: -trial.score)

        def retrain(runs, scores=scores):
            return [Scores(scores[trial.number, [seed]]) for trial, seed in runs]

        results[confirm(trials[0], best_first, 0, 1, retrain).result] += 1
    return results


def test_a_setting_without_effect_ends_unclear_19_times_in_20():
    results = simulated_searches(effect=0)
    assert 935 <= results["unclear"] <= 965
    assert results["better"] <= 35


def test_a_setting_that_clearly_helps_ends_better():
    assert simulated_searches(effect=4)["better"] >= 980


@pytest.mark.parametrize("sign", [1, -1])
def test_only_the_last_five_seeds_give_the_result(sign):
    # Trial 2 is far ahead on the seeds that choose. On the others it leads by 1 to 5.
    def score(number, seed):
        lead = 1000 if seed <= 2 else seed - 2
        return sign * (10 * seed + lead * (number == 2))

    confirmation = confirmed(score, sign=sign)
    assert (confirmation.best.trial.number, confirmation.result) == (2, "better")
    margin = 2.776 * np.sqrt(2.5 / 5)
    assert confirmation.interval == pytest.approx((3 * sign - margin, 3 * sign + margin), abs=1e-3)


@pytest.mark.parametrize(("lead", "result"), [(0, "unclear"), (-1, "worse")])
def test_the_users_settings_stay_unless_they_are_beaten(lead, result):
    confirmation = confirmed(lambda number, seed: seed + lead * (number > 0))
    assert (confirmation.result, confirmation.best.trial.number) == (result, 0)


def test_a_run_that_fails_counts_as_bad():
    assert confirmed(lambda number, seed: None if number == 0 else 1).result == "better"
    assert confirmed(lambda number, seed: None if number else 1).result == "worse"
    shaky = confirmed(lambda number, seed: None if (number, seed) == (1, 1) else 9 - number)
    assert shaky.winner.trial.number == 2
    fails_once = confirmed(lambda number, seed: None if number and seed == 3 else number, count=2)
    assert fails_once.interval == pytest.approx((0.8 - 0.555, 0.8 + 0.555), abs=1e-3)


def test_an_estimate_in_doubt_decides_nothing():
    confirmation = confirmed(lambda number, seed: number or Scores(is_in_doubt=True))
    assert confirmation.result == "unclear"


@pytest.mark.parametrize("shape", [(4,), (3, 4)], ids=["problems", "starts of a log"])
def test_more_seeds_do_not_outweigh_few_shared_cases(shape):
    lead = np.broadcast_to([9.0, -4, -4, 1], shape)  # A mean of 0.5 with every seed.
    confirmation = confirmed(
        lambda number, seed: Scores(lead * bool(number), has_shared_cases=True)
    )
    assert confirmation.result == "unclear"


def test_one_quick_success_does_not_beat_many_slow_ones():
    def time_to_goal(number, seed):
        times = [1.0] + [np.nan] * 9 if number else [5.0] * 10
        return Scores(np.array(times), "info.time_to_goal")

    confirmation = confirmed(time_to_goal, sign=-1)
    assert (confirmation.result, confirmation.best.trial.number) == ("worse", 0)
