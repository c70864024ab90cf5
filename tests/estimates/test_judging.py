"""The statistics of an estimate, on returns whose truth is known."""

import numpy as np
import pytest
import torch

from rllib_lite.estimates.judging import Played, against_log, interval, with_baseline
from rllib_lite.estimates.model.log_model import shows_a_time_limit
from rllib_lite.storage.records.estimates import Fitted

LOGGED = 100 + np.tile([-1.0, 1.0], 10)


def played(mean, outside_log=0, outlasting=0):
    noise = np.random.default_rng(round(mean)).normal(0, 0.1, (8, 20))
    return Played(LOGGED - 100 + mean + noise, outside_log, 0, outlasting)


@pytest.mark.parametrize(("of_models", "of_starts"), [(1, 0), (0, 1), (1, 4)])
def test_the_interval_covers_the_truth_whatever_the_error_comes_from(of_models, of_starts):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        # The members share the log's error, and a bootstrap scatters them by as much again.
        members = rng.normal(0, of_models) + rng.normal(0, of_models, (8, 1))
        low, high = interval(members + rng.normal(0, of_starts, 20))
        covered += low < 0 < high
    assert 920 < covered < 975


@pytest.mark.parametrize(
    ("policy", "behaviour", "result"),
    [
        (110, 100, "better"),
        (90, 100, "worse"),
        (100, 100, "unclear"),
        (99, 96, "unclear"),  # It only beats a poor imitation of the log.
        (103, 104, "unclear"),  # It only gains from a model that is too kind.
    ],
)
def test_a_lead_must_outlast_the_models_error(policy, behaviour, result):
    estimate = against_log(Fitted(), played(policy), played(behaviour).returns, LOGGED)
    assert (estimate.result, estimate.doubt) == (result, None)


@pytest.mark.parametrize(
    ("policy", "behaviour", "doubt"),
    [
        (played(200), played(120), "The model fails its check"),
        (played(200, outside_log=0.3), played(100), "leaves the log in 30% of its steps"),
        (played(200, outlasting=0.5), played(100), "outlasts the longest logged episode"),
    ],
)
def test_no_lead_counts_against_a_doubt(policy, behaviour, doubt):
    estimate = against_log(Fitted(), policy, behaviour.returns, LOGGED)
    assert estimate.result == "unclear"
    assert doubt in estimate.doubt
    assert with_baseline(estimate, policy, played(50)).baseline["result"] == "unclear"


def test_a_few_noisy_episodes_cannot_vouch_for_the_imitation():
    logged = np.array([40.0, 160, 100, 40, 160])
    estimate = against_log(
        Fitted(), Played(np.full((8, 5), 120.0), 0, 0, 0), np.full((8, 5), 100.0), logged
    )
    assert estimate.result == "unclear"


def test_a_baseline_that_leaves_the_log_is_not_beaten():
    estimate = against_log(Fitted(), played(110), played(100).returns, LOGGED)
    assert with_baseline(estimate, played(110), played(50)).baseline["result"] == "better"
    compared = with_baseline(estimate, played(110), played(50, outside_log=0.5))
    assert (compared.result, compared.baseline["result"]) == ("better", "unclear")


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([30] * 25, True),
        ([1] * 25, True),
        ([*range(10, 200), 200, 200, 200, 200], True),
        ([*range(10, 200), 200], False),
        ([80] * 40 + [81] * 20 + [82] * 10 + [83] * 5 + [84] * 3, False),
    ],
)
def test_a_time_limit_shows_as_a_pile_of_longest_episodes(lengths, expected):
    assert shows_a_time_limit(torch.tensor(lengths)) == expected
