"""Reading a search's ranges, and the values that are proposed from them."""

import pytest

from rllib_lite import load_config
from rllib_lite.errors import InputError
from rllib_lite.jobs.tuning.proposals import propose
from rllib_lite.jobs.tuning.record import Trial
from rllib_lite.jobs.tuning.space import Choices, Interval, space_of, split_lines

CONFIG = load_config("cartpole-ppo", "env.kwargs={size: 4, penalty: 0.5}")


def space(*lines):
    return space_of(CONFIG, split_lines(lines))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("algorithm.learning_rate=log(1e-5, 1e-2)", Interval(1e-5, 1e-2, True, False)),
        (" algorithm.learning_rate = LOG (1E-5,0.01) ", Interval(1e-5, 1e-2, True, False)),
        ("algorithm.epochs=linear(1.5, 8.5)", Interval(2, 8, False, True)),
        ("algorithm.value_coef=linear(0, 3)", Interval(0, 3, False, False)),
        ("algorithm.max_grad_norm=log(1, 10)", Interval(1, 10, True, False)),
        ("env.max_episode_steps=log(1e1, 1e3)", Interval(10, 1000, True, True)),
        ("env.kwargs.size=linear(2, 9)", Interval(2, 9, False, True)),
        ("env.kwargs.penalty=linear(0, 9)", Interval(0, 9, False, False)),
        ("env.kwargs.share=linear(0, 1)", Interval(0, 1, False, False)),
        ("model.hidden=[[8], [8, 8], [8]]", Choices([[8], [8, 8]])),
    ],
)
def test_a_range_is_whole_if_its_setting_is(line, expected):
    assert list(space(line).values()) == [expected]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["algorithm.epochs"], "write KEY=RANGE"),
        (["algorithm.epochs=[1]", "algorithm.epochs=[2]"], "twice"),
        (["algorithm.epochs=4"], r"give log\(a, b\), linear\(a, b\) or a list"),
        (["algorithm.epochs=uniform(1, 4)"], r"give log\(a, b\)"),
        (["algorithm.epochs=[]"], "or a list"),
        (["algorithm.epoch=linear(1, 4)"], "Did you mean algorithm.epochs"),
        (["algorithm.epochs=linear(0, 4)"], "algorithm.epochs is 0"),
        (["algorithm.epochs=linear(1.2, 1.8)"], "no whole number"),
        (["algorithm.gamma=linear(0.9, 1.1)"], "algorithm.gamma is 1.1"),
        (["algorithm.gamma=linear(0,9, 0,99)"], "a point for decimals"),
        (["algorithm.gamma=linear(0.9, .nan)"], "two finite numbers"),
        (["algorithm.gamma=linear(0.99, 0.9)"], "the lower end first"),
        (["algorithm.entropy_coef=log(0, 0.1)"], "must be above 0"),
        (["model.hidden=linear(8, 64)"], "model.hidden is 8"),
        (["env.problems=[a.csv, b.csv]"], "set evaluation.problems"),
        (["seed=[1, 2]"], "lucky seed"),
        (["evaluation.final_episodes=[1, 2]"], "scored alike"),
    ],
)
def test_a_bad_space_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        space(*lines)


@pytest.mark.parametrize(
    "recipe",
    ["cartpole-ppo", "cartpole-grpo", "cartpole-dqn", "pendulum-sac", "bandit-llm", "bc", "iql"],
)
def test_every_built_in_algorithm_has_a_default_space(recipe):
    if "-" in recipe:
        config = load_config(recipe)
    else:
        config = load_config({"offline": {"data": "log.csv"}, "algorithm": {"type": recipe}})
    assert "algorithm.learning_rate" in space_of(config, None)


def proposed(ranges, count, score, sign=1):
    """The values of `count` trials, each of which gets `score(values)`, or fails for None."""
    trials = []
    while len(trials) < count and (values := propose(ranges, trials, 0, sign)):
        result = score(values)
        status = "failed" if result is None else "finished"
        trial = Trial(number=len(trials), values=values, folder="", status=status, score=result)
        trials.append(trial)
    return [trial.values for trial in trials]


@pytest.mark.parametrize("sign", [1, -1])
def test_proposals_close_in_on_the_best_value(sign):
    ranges = {"x": Interval(0, 100, False, False)}
    tried = proposed(ranges, 40, lambda values: -sign * abs(values["x"] - 70), sign)
    assert sum(50 < values["x"] < 90 for values in tried[20:]) >= 13  # At random, 8.


def test_proposals_keep_away_from_failures():
    ranges = {"x": Interval(0, 100, False, False)}
    tried = proposed(ranges, 40, lambda values: 0 if values["x"] < 25 else None)
    assert sum(values["x"] < 25 for values in tried[20:]) >= 10  # At random, 5.


def test_no_values_are_proposed_twice():
    ranges = space("algorithm.epochs=linear(1, 3)", "model.hidden=[[8], [16]]")
    tried = proposed(ranges, 30, lambda values: 0)
    assert sorted(tuple(values.values()) for values in tried) == [
        (epochs, [width]) for epochs in (1, 2, 3) for width in (8, 16)
    ]
    assert {type(values["algorithm.epochs"]) for values in tried} == {int}


def test_a_value_keeps_the_digits_that_matter_in_its_range():
    assert Interval(1e-6, 1, True, False).rounded(0.000123456) == 0.000123
    assert Interval(0.999, 0.9999, False, False).rounded(0.99912341) == 0.9991234
    assert Interval(0.12345, 9, False, False).rounded(0.12346) == 0.12345
