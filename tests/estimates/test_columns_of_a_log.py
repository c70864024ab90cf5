"""How each column of an observation changes is found from the log alone."""

import numpy as np
import pytest
import torch

from rllib_lite.estimates.model.columns import Columns
from rllib_lite.estimates.model.features import Features

STEPS = 2000
RNG = np.random.default_rng(0)


def kinds_of(obs, actions, next_obs):
    inputs = torch.tensor(np.column_stack([*obs, *actions]), dtype=torch.float64)
    next_obs = torch.tensor(np.column_stack(next_obs), dtype=torch.float64)
    is_label = [False] * inputs.shape[1]
    features = Features.of(inputs, is_label)
    return Columns.of(features, inputs, next_obs, is_label), features


def test_counters_clocks_queues_and_clipped_sums_need_no_network():
    day = RNG.integers(500, size=STEPS)
    hour = RNG.integers(24, size=STEPS)
    weekday = np.eye(7)[RNG.integers(7, size=STEPS)]
    queue, charge, order = RNG.uniform(0, 100, (3, STEPS))
    obs = [day, hour, queue, charge, *weekday.T]
    charged = np.clip(charge + order - 50, 0, 100)
    next_obs = [day + 1, (hour + 1) % 24, 3 * order, charged, *np.roll(weekday, 1, 1).T]
    columns, features = kinds_of(obs, [order], next_obs)
    assert sorted(columns.exact.tolist()) == list(range(11))

    sunday_night = torch.tensor([[17, 23, 5, 90, 0, 0, 0, 0, 0, 0, 1, 80]], dtype=torch.float64)
    predicted = torch.zeros(1, 11, dtype=torch.float64)
    predicted[:, columns.exact] = columns.by_formula(features(sunday_night))
    expected = [18, 0, 240, 100, 1, 0, 0, 0, 0, 0, 0]
    assert columns.limits.apply(predicted)[0].tolist() == pytest.approx(expected)


def test_random_columns_are_choices_or_numbers():
    seats = RNG.integers(5, 300, STEPS)
    weather, next_weather = np.eye(3)[RNG.integers(3, size=(2, STEPS))]
    level, demand, next_demand, action = RNG.normal(size=(4, STEPS))
    next_level = level + RNG.normal(0, 0.1, STEPS)
    next_obs = [seats - RNG.integers(4, size=STEPS), *next_weather.T, next_level, next_demand]
    columns, _ = kinds_of([seats, *weather.T, level, demand], [action], next_obs)

    sold, sky = columns.choices
    assert (sold.outcomes[:, 0].tolist(), sold.is_change) == ([-3, -2, -1, 0], True)
    assert (sky.columns.tolist(), sky.is_change) == ([1, 2, 3], False)
    assert (columns.numbers.tolist(), columns.is_change.tolist()) == ([4, 5], [True, False])
    assert columns.limits.is_whole.tolist() == [True] * 4 + [False] * 2


def test_one_exception_among_many_steps_rules_a_formula_out():
    count = np.arange(30_000.0)
    following = count + 1
    following[12_345] = 0
    columns, _ = kinds_of([count], [count % 2], [following])
    assert not len(columns.exact)


def test_a_stock_that_never_ran_out_does_not_become_negative():
    stock, temperature = RNG.normal([[20], [0]], 4, (2, STEPS))
    columns, _ = kinds_of([stock, temperature], [stock], [stock[::-1], temperature[::-1]])
    assert columns.limits.apply(torch.tensor([-1.0, -20.0]).double()).tolist() == [0, -20]
