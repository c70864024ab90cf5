"""Runs of several agents: resuming, their policies, and what else is done with a stored run."""

import numpy as np
import onnxruntime
import pytest
from below_flow import evaluate, retrain, train, train_to, tune
from PIL import Image
from runs import AUTO, metrics, small
from small_tasks.games import game_config, rows_of

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError
from rllib_lite.jobs.exports import export_rollouts, export_run
from rllib_lite.jobs.sweeps import members_of
from rllib_lite.reports.artifacts import policy_section
from rllib_lite.storage.history import History

CENTRAL = "multi_agent.critic=central"
WHIMSICAL = "multi_agent.opponents=[pool, 'small_tasks.games:whimsical']"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    run = tmp_path_factory.mktemp("signals")
    train(game_config("Signals", CENTRAL), run)
    return run


@pytest.mark.parametrize(
    "settings",
    [
        ("Motley", CENTRAL),
        ("Shifts", CENTRAL, "model.memory=lstm"),
        ("Stones", WHIMSICAL, "model.memory=gru", "multi_agent.pool_size=2"),
        ("classic/tictactoe-v3", CENTRAL, "rollout.overlap=true", "storage.keep_checkpoints=1"),
    ],
    ids=lambda settings: settings[0],
)
def test_a_run_that_is_left_in_mid_episode_ends_on_the_same_weights(tmp_path, settings):
    config = game_config(*settings, "iterations=4")
    whole = train(config, tmp_path / "whole")
    for iteration in (1, 2, 3):
        train_to(iteration, config, tmp_path / "parts")
    parts = train(config, tmp_path / "parts")
    assert parts["weights_digest"] == whole["weights_digest"]
    assert parts["eval_info"] == whole["eval_info"]
    assert any(row["end"] == "cut" for row in rows_of(tmp_path / "parts"))
    assert not any(line["restarted_episodes"] for line in metrics(tmp_path / "parts"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "workers", [AUTO, pytest.param(("rollout.workers=2",), marks=pytest.mark.slow)]
)
def test_the_workers_change_no_result(tmp_path, workers):
    config = game_config("classic/tictactoe-v3", CENTRAL)
    here = train(config, tmp_path / "here")
    train_to(1, config, tmp_path / "there")
    there = train(load_config(config, *workers), tmp_path / "there")
    assert (there["weights_digest"], there["eval_info"]) == (
        here["weights_digest"],
        here["eval_info"],
    )


def test_episodes_that_cannot_be_replayed_begin_anew(tmp_path, caplog):
    train_to(1, game_config("Unseeded"), tmp_path)
    train_to(2, game_config("Unseeded"), tmp_path)
    assert metrics(tmp_path)[1]["restarted_episodes"] == 4
    assert "ignores its seed" in caplog.text


def test_each_policy_is_loaded_and_exported_by_its_name(team, tmp_path):
    heard = np.eye(3, dtype=np.float32)
    export_run(team, tmp_path / "listener.onnx", policy="listener")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "listener.onnx").run(None, {"obs": heard})
    assert exported.tolist() == load_policy(team, "listener").act(heard).tolist()
    assert "--policy speaker" in policy_section(History.of(team))
    with pytest.raises(InputError, match="the policies speaker, listener; name one"):
        load_policy(team)
    with pytest.raises(InputError, match="Did you mean listener"):
        export_run(team, tmp_path / "out.pt2", policy="listner")


def test_a_single_agent_has_no_policy_by_name(tmp_path):
    train_to(0, small(), tmp_path)
    with pytest.raises(InputError, match="single agent"):
        load_policy(tmp_path, "speaker")


def test_a_function_plays_a_fixed_policy(tmp_path):
    fixed = "multi_agent.policies={bot: {agents: listener, fixed: 'small_tasks.games:by_name'}}"
    summary = train(game_config("Signals", fixed), tmp_path)
    for row in rows_of(tmp_path):
        assert row["agent"] == "speaker"
        if row["end"] != "cut":  # The function always guesses 1.
            assert row["episode_return"] == row["obs.coin"][-1]
    assert summary["eval_info"]["info.policy_mean_return.bot"] == summary["eval_return"]
    assert load_policy(tmp_path).action_space.n == 3


def test_another_run_plays_a_fixed_policy_for_the_baseline_too(team, tmp_path):
    fixed = f"multi_agent.policies={{partner: {{agents: listener, fixed: {team}}}}}"
    config = game_config("Signals", fixed, "iterations=0", f"evaluation.baseline={team}")
    summary = train(config, tmp_path, from_run=team)
    assert summary["eval_return"] == History.of(team).summary()["eval_return"]
    assert summary["compared_with"]["baseline"]["difference_interval"] == [0, 0]


def test_a_run_starts_from_all_networks_of_another(team, tmp_path):
    summary = train(game_config("Signals", CENTRAL, "iterations=0"), tmp_path, from_run=team)
    assert summary["weights_digest"] == History.of(team).summary()["weights_digest"]


@pytest.mark.slow
def test_a_team_is_retrained(tmp_path):
    config = game_config("Signals", "evaluation.final_episodes=60", "seed=1")
    assert retrain(load_config(config, "iterations=0"), tmp_path)["event"] == "promoted"
    longer = ("iterations=25", "rollout.envs=16", "rollout.steps=16", "algorithm.minibatch_size=64")
    tick = retrain(load_config(config, *longer), tmp_path)
    assert (tick["event"], tick["verdict"]["candidate_return"]) == ("promoted", 1)


@pytest.mark.slow
def test_a_sweep_finds_its_members_again(tmp_path):
    request = (game_config("Stones"), {"algorithm.epochs": [1]}, [0], tmp_path)
    (member,) = members_of(*request)
    train_to(1, member.config, member.run_dir)
    assert [each.run_dir for each in members_of(*request)] == [member.run_dir]


@pytest.mark.slow
def test_a_search_tunes_self_play(tmp_path):
    result = tune(game_config("Stones", "evaluation.every=1"), None, tmp_path, trials=3)
    assert result["trials"][0]["settings"]["algorithm.entropy_coef"] > 0.05
    assert load_config(result["best"]["config"]).env.id.endswith("Stones")


def test_a_team_is_filmed(team):
    with Image.open(evaluate(team, 1, video=True)["video"]) as gif:
        assert gif.n_frames == 3


def test_what_needs_a_single_agent_is_refused(team, tmp_path):
    with pytest.raises(InputError, match="steps of several agents"):
        export_rollouts(team, "team/signals-v0")
    with pytest.raises(InputError, match="those of several agents"):
        train(small(), tmp_path, from_run=team)
