"""A run that does not learn names the cause, and the setting that it suggests helps."""

import pytest
from below_flow import train
from builders import config_for
from runs import IN_PROCESS

from rllib_lite import load_config
from rllib_lite.pipeline.verdict.diagnosis import diagnose
from rllib_lite.storage.records import Verdict

TASKS = "small_tasks.ailing"
QUICK = (
    "iterations=10",
    "rollout.envs=16",
    "rollout.steps=24",
    "evaluation.every=null",
    "evaluation.final_episodes=50",
    *IN_PROCESS,
)
AILMENTS = {
    "no_reward": ("Corridor", "env.max_episode_steps=5"),
    "same_returns": ("Corridor", "env.max_episode_steps=5", "env.kwargs.step_reward=-1"),
    "large_updates": ("Dose", "algorithm.learning_rate=0.3"),
    "useless_critic": ("Cue", "seed=1"),
    "actions_at_bounds": ("Dose", "model.initial_log_std=5"),
    "still_rising": (
        "Throttle",
        "iterations=12",
        "rollout.steps=64",
        "algorithm={learning_rate: 0.00005, learning_rate_schedule: constant, minibatch_size: 342}",
    ),
}


def check_that_the_advice_helps(folder, config, cause, start=None):
    ailing = train(config, folder / "ailing", start)
    advice = ailing["diagnosis"][0]
    assert advice["cause"] == cause

    cured = train(load_config(config, advice["setting"]), folder / "cured", start)
    assert cured["compared_with"]["start"]["result"] == "better"
    assert cured["diagnosis"] == []


@pytest.mark.parametrize(
    "cause",
    [pytest.param(c, marks=[pytest.mark.slow] if c == "still_rising" else []) for c in AILMENTS],
)
def test_following_the_advice_helps(tmp_path, cause):
    task, *overrides = AILMENTS[cause]
    check_that_the_advice_helps(tmp_path, config_for(f"{TASKS}:{task}", *QUICK, *overrides), cause)


@pytest.mark.slow
def test_a_policy_that_has_learned_to_play_safe_needs_an_entropy_bonus(tmp_path):
    task = f"{TASKS}:Combination"
    train(config_for(task, *QUICK, "iterations=3", prize=0), tmp_path / "safe")
    config = config_for(task, *QUICK, "iterations=20")
    check_that_the_advice_helps(tmp_path, config, "collapsed_entropy", tmp_path / "safe")


def test_a_fall_from_an_earlier_checkpoint_is_named(tmp_path):
    settings = (*QUICK, "evaluation.every=5", "algorithm.learning_rate_schedule=constant")
    config = config_for(f"{TASKS}:Dose", *settings)
    assert train(config, tmp_path)["diagnosis"] == []
    ruined = train(load_config(config, "iterations=15", "algorithm.learning_rate=1"), tmp_path)
    fall, why, *_ = ruined["diagnosis"]
    assert (fall["cause"], why["cause"]) == ("fell_from_best", "large_updates")
    assert "give `best` as the checkpoint" in fall["text"]


def test_too_few_episodes_are_all_that_is_said(tmp_path):
    config = config_for(f"{TASKS}:Dose", *QUICK, "iterations=1", "evaluation.final_episodes=4")
    causes = train(config, tmp_path)["diagnosis"]
    assert [cause["setting"] for cause in causes] == ["evaluation.final_episodes=100"]


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ({"cut_rate": 0.75, "failed_episodes": 0}, ["cut_answers"]),
        ({"cut_rate": 0.25, "failed_episodes": 2}, ["failed_episodes"]),
        ({"cut_rate": 0.25, "failed_episodes": 1}, ["unknown"]),
        ({"cut_rate": 1, "rewarded_share": 0}, ["cut_answers", "no_reward"]),
    ],
)
def test_cut_off_answers_and_failed_episodes_are_named(line, causes):
    unclear = {"score": 0, "difference_interval": [-1, 1], "result": "unclear"}
    verdict = Verdict(compared_with={"start": unclear})
    found = diagnose(load_config("bandit-llm"), [line | {"episodes": 12}] * 2, verdict)
    assert [cause["cause"] for cause in found] == causes
