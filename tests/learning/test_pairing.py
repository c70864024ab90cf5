"""A verdict is honest: it seldom sees a lead where there is none, and sees a clear one."""

import numpy as np
import pytest

from rllib_lite.pipeline.verdict.pairing import compare_scores
from rllib_lite.reports.verdicts import verdict_sentence


def share_of(result, episodes, lead, draw):
    """`lead` is in standard errors of the mean difference."""
    rng = np.random.default_rng(0)
    spread = np.std(draw(rng, 100_000) - draw(rng, 100_000))
    count = 0
    for _ in range(1000):
        luck = 50 * rng.standard_normal(episodes)
        ours = luck + draw(rng, episodes) + lead * spread / np.sqrt(episodes)
        count += compare_scores(ours, luck + draw(rng, episodes))["result"] == result
    return count / 1000


DRAWS = {
    "normal": lambda rng, count: rng.standard_normal(count),
    "skewed": lambda rng, count: rng.exponential(size=count),
    "wins": lambda rng, count: (rng.random(count) < 0.3).astype(float),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
@pytest.mark.parametrize("episodes", [10, 100])
def test_equal_policies_are_unclear_and_a_clear_lead_is_better(episodes, draw):
    assert 0.93 <= share_of("unclear", episodes, 0, draw) <= 0.975
    assert share_of("better", episodes, 4, draw) >= 0.9


def test_the_interval_is_students():
    compared = compare_scores(np.array([11.0, 22, 33, 44, 55]), np.array([10.0, 20, 30, 40, 50]))
    reach = 2.7764 * np.sqrt(2.5 / 5)
    assert compared["difference_interval"] == pytest.approx([3 - reach, 3 + reach], abs=1e-3)
    assert (compared["score"], compared["result"]) == (30, "better")


def test_identical_scores_and_too_few_episodes_are_unclear():
    scores = np.arange(1.0, 101)
    assert compare_scores(scores, scores)["result"] == "unclear"
    assert compare_scores(scores * (1 + 1e-7), scores)["result"] == "unclear"
    assert compare_scores(scores[:4] + 100, scores[:4]) == {
        "score": 2.5,
        "difference_interval": None,
        "result": "unclear",
    }


def test_spoiling_episodes_gains_nothing():
    theirs = np.tile([0.0, 1], 20)
    ours = np.where(theirs == 0, np.nan, theirs)
    assert compare_scores(ours, theirs)["result"] == "unclear"


@pytest.mark.parametrize(
    ("interval", "result", "sentence"),
    [
        ([131, 173], "better", "Better than the baseline by 152 (95% interval 131 to 173)."),
        ([-3, -1], "worse", "Worse than the baseline by 2 (95% interval 1 to 3)."),
        (
            [-1, 2500],
            "unclear",
            "Not clearly different from the baseline (95% interval -1 to 2,500).",
        ),
        ([0, 0], "unclear", "The same as the baseline in every episode."),
        (None, "unclear", "Too few episodes to tell whether it is better than the baseline."),
    ],
)
def test_sentences(interval, result, sentence):
    compared = {"score": 0, "difference_interval": interval, "result": result}
    assert verdict_sentence({"baseline": compared}) == sentence


def test_never_reaching_a_figure_is_worse_than_always_reaching_it():
    minutes = np.full(10, 8.0)
    never = np.full(10, np.nan)
    assert compare_scores(minutes, never, "info.minutes", True)["result"] == "better"
