"""Opponents in training and in evaluation, the pool, and a candidate's games with its champion."""

import re
import shutil
import sys
import types

import pytest
from below_flow import evaluate, retrain, train, train_to
from runs import metrics
from small_tasks.games import game_config, rows_of

from rllib_lite import load_config
from rllib_lite.cli.printing import summary_text
from rllib_lite.errors import InputError
from rllib_lite.jobs.unpinning import unpin
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History
from rllib_lite.storage.retention.pruning import stored_iterations

PERFECT = "small_tasks.games:perfect"
FIRST_WINS = {"movers": ["p_0", "p_1"], "rewards": [{}, {"p_0": 3, "p_1": -3}]}
LEARNING = ("iterations=8", "rollout={workers: 0, envs: 16, steps: 64}", "algorithm={}")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("stones")
    settings = (
        "multi_agent.pool_size=3",
        "evaluation={every: 4, episodes: 20, final_episodes: 40}",
    )
    train(game_config("Stones", *LEARNING, *settings, f"evaluation.baseline={PERFECT}"), run)
    return run


def test_each_opponent_is_met_from_every_side(tmp_path):
    config = game_config("Scripted", "evaluation.baseline=small_tasks.games:zero", **FIRST_WINS)
    summary = train(config, tmp_path)
    info = summary["eval_info"]
    for opponent in ("random", "start", "baseline"):
        assert info[f"info.vs_{opponent}.as_p_0.wins"] == 1
        assert info[f"info.vs_{opponent}.as_p_1.losses"] == 1
        assert (info[f"info.vs_{opponent}.wins"], info[f"info.vs_{opponent}.draws"]) == (0.5, 0)
        # Who begins decides this game, which is no merit of either player.
        expected = {"score": 0, "difference_interval": [0, 0], "result": "unclear"}
        assert summary["compared_with"][opponent] == expected
    assert "vs random   50% wins, 0% draws, 50% losses. As p_0: 100% wins" in summary_text(summary)


def test_the_verdict_and_the_best_checkpoint_go_by_the_games(trained):
    history = History.of(trained)
    summary = history.summary()
    results = {name: each["result"] for name, each in summary["compared_with"].items()}
    assert results == {"start": "better", "random": "better", "baseline": "worse"}
    info = summary["eval_info"]
    leads = [info[f"info.vs_{name}.wins"] - info[f"info.vs_{name}.losses"] for name in results]
    assert summary["eval_return"] == pytest.approx(sum(leads) / 3)
    scores = {line["iteration"]: line["eval_return"] for line in metrics(trained)[3::4]}
    assert history.checkpoint("best").iteration == max(scores, key=scores.get)
    assert evaluate(trained, 40)["compared_with"] == summary["compared_with"]


def test_weights_are_level_with_their_own_copy(trained, tmp_path):
    config = game_config("Stones", "iterations=0", f"evaluation.baseline={trained}")
    compared = train(config, tmp_path, from_run=trained)["compared_with"]
    assert compared["baseline"]["difference_interval"] == [0, 0]


def test_the_pool_is_pinned_and_spans_the_run(trained):
    history = History.of(trained)
    pools = [list(history.progress(number).checkpoint.pool) for number in range(9)]
    assert pools == [[], [0], [0, 1], [0, 1, 2], [0, 2], [0, 2, 4], [0, 2, 4], [0, 4], [0, 4]]
    pins = {pin["iteration"]: pin["reasons"] for pin in history.pins()}
    assert pins[0] == ["first weights", "opponent"]
    assert "opponent" in pins[4]
    with pytest.raises(InputError, match="in the pool of opponents"):
        unpin(trained, 4)


def test_a_former_member_stays_while_a_kept_checkpoint_needs_it(tmp_path):
    config = game_config(
        "Stones", "multi_agent.pool_size=3", "storage.keep_checkpoints=2", "iterations=9"
    )
    undisturbed = train(config, tmp_path / "whole")["weights_digest"]
    train_to(7, config, run := tmp_path / "run")
    assert stored_iterations(History.of(run).storage) == [0, 2, 4, 6, 7]
    assert [path.name for path in (run / "checkpoints/000002").iterdir()] == ["state.safetensors"]
    (run / "checkpoints/000007/learner.safetensors").write_bytes(b"damaged")
    train_to(0, config, run)
    assert History.of(run).progress().iteration == 6
    assert train(config, run)["weights_digest"] == undisturbed
    assert stored_iterations(History.of(run).storage) == [0, 4, 8, 9]


def test_the_report_shows_the_pool_against_itself(trained, tmp_path):
    tournament = History.of(trained).verdict.tournament
    assert tournament.iterations == [0, 4, 8]
    assert tournament.leads[2][0] == -tournament.leads[0][2] > 0.3
    write_report([trained], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"<td>8</td><td>{tournament.leads[2][0]:+.3g}</td>" in page
    assert re.search("vs baseline</td><td>.*% wins", page)


@pytest.mark.parametrize("opponent", ["pool", "random", PERFECT])
def test_only_the_learning_side_is_stored(tmp_path, opponent):
    train_to(3, game_config("Stones", f"multi_agent.opponents={opponent}"), tmp_path)
    sides = {(row["episode_id"], row["agent"]) for row in rows_of(tmp_path)}
    assert len(sides) == len({episode for episode, _ in sides})
    assert {agent for _, agent in sides} == {"player_0", "player_1"}


def test_a_fixed_opponent_really_plays(tmp_path):
    train_to(3, game_config("Stones", f"multi_agent.opponents={PERFECT}"), tmp_path)
    for row in rows_of(tmp_path):
        for stones, taken, after in zip(row["obs"], row["action"], row["obs"][1:], strict=False):
            assert after == stones - taken - ((stones - taken) % 4 or 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    ["opponents=__main__:rule", "policies={bot: {agents: player_1, fixed: __main__:rule}}"],
)
def test_a_function_of_a_notebook_reaches_the_workers(tmp_path, monkeypatch, setting):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec("def rule(stones): return dict.fromkeys(range(22), 1)[stones]", vars(notebook))
    train_to(1, game_config("Stones", f"multi_agent.{setting}", "rollout.workers=1"), tmp_path)
    for row in rows_of(tmp_path):
        for stones, taken, after in zip(row["obs"], row["action"], row["obs"][1:], strict=False):
            assert after == stones - taken - 1


def test_another_run_is_an_opponent_even_after_it_is_gone(trained, tmp_path):
    other = shutil.copytree(trained, tmp_path / "other")
    config = game_config("Stones", f"multi_agent.opponents={other}", "rollout.steps=64")
    whole = train(config, tmp_path / "whole")
    assert metrics(tmp_path / "whole")[0]["info.vs_fixed.losses"] > 0.6
    train_to(1, config, tmp_path / "parts")
    shutil.rmtree(other)
    assert train(config, tmp_path / "parts")["weights_digest"] == whole["weights_digest"]


def test_the_candidate_plays_the_champion(tmp_path):
    config = game_config("Stones", "evaluation.final_episodes=60")
    outcomes = []
    for settings in (("iterations=1",), LEARNING, ("iterations=2",)):
        tick = retrain(load_config(config, *settings), tmp_path, from_champion=False)
        outcomes.append(tick["event"])
    assert outcomes == ["promoted", "promoted", "rejected"]
    verdict = tick["verdict"]
    assert verdict["figure"] == "head-to-head return"
    assert verdict["champion_return"] == -verdict["candidate_return"] > 0
    assert evaluate(tmp_path / "champion")["compared_with"]["start"]["result"] == "better"


def test_a_first_candidate_must_beat_the_baseline_in_their_games(tmp_path):
    tick = retrain(game_config("Stones", f"evaluation.baseline={PERFECT}"), tmp_path)
    assert (tick["event"], tick["verdict"]["against"]) == ("rejected", "baseline")


def test_scores_against_another_baseline_are_not_compared(tmp_path, caplog):
    config = game_config("Stones", "evaluation.every=1")
    train(config, tmp_path)
    train(load_config(config, "iterations=4", f"evaluation.baseline={PERFECT}"), tmp_path)
    assert History.of(tmp_path).checkpoint("best").iteration == 4
    assert "compared only with those that are scored this way" in caplog.text


def test_an_illegal_move_of_a_rule_is_reported_with_its_position(tmp_path):
    rule = "small_tasks.games:three_whatever_is_left"
    config = game_config("Stones", f"evaluation.baseline={rule}", "evaluation.final_episodes=50")
    with pytest.raises(InputError, match="whose entry in action_mask is true") as raised:
        train(config, tmp_path)
    position = r"observation (1 of player_\d.*\[1 0 0\]|2 of player_\d.*\[1 1 0\])"
    assert re.search(position, str(raised.value))
