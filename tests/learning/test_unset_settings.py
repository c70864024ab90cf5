"""A setting that the user leaves unset suits the model, or comes from the starting weights."""

import pytest
from below_flow import train
from builders import config_for
from runs import IN_PROCESS

from rllib_lite import load_config
from rllib_lite.errors import InputError
from rllib_lite.pipeline.checks.dry_run import dry_run
from rllib_lite.storage.history import History

QUICK = ("iterations=1", "rollout.steps=4", "evaluation={every: null, final_episodes: 1}")


def cartpole(*overrides):
    return config_for("CartPole-v1", *QUICK, *IN_PROCESS, *overrides)


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ([], 2e-3),
        (["model.hidden=[256, 256]"], 5e-4),
        (["model.activation=relu"], 5e-4),
        (["model.hidden=[256, 256]", "algorithm.learning_rate=0.002"], 2e-3),
    ],
)
def test_the_learning_rate_suits_the_width_unless_it_is_given(tmp_path, overrides, rate):
    plan = dry_run(cartpole(*overrides), tmp_path / "run", None)
    assert plan["config"]["algorithm"]["learning_rate"] == rate


def test_the_model_is_that_of_the_starting_weights_unless_it_is_given(tmp_path):
    train(cartpole("model.hidden=[8]", "model.normalize_observations=false"), tmp_path / "first")
    summary = train(cartpole(), tmp_path / "next", tmp_path / "first")
    assert History.of(tmp_path / "next").config.model == History.of(tmp_path / "first").config.model
    assert train(cartpole(), tmp_path / "next", tmp_path / "first") == summary
    with pytest.raises(InputError, match=r"model\.normalize_observations"):
        train(cartpole("model.normalize_observations=true"), tmp_path / "last", tmp_path / "first")


def test_version_1_brings_the_old_defaults_back():
    old = load_config({"env": {"id": "CartPole-v1"}}, "version=1")
    assert (old.algorithm.learning_rate, old.algorithm.epochs) == (3e-4, 4)
    assert not old.model.normalize_observations
    assert not old.algorithm.normalize_rewards
