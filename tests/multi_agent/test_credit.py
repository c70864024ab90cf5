"""What a batch holds of games whose rewards are known by hand, read with pyarrow alone."""

import itertools

import pytest
import torch
from below_flow import train, train_to
from runs import metrics
from small_tasks.games import game_config, rows_of

from rllib_lite import load_policy
from rllib_lite.data import Batch

TOGETHER = "multi_agent.opponents=none"


def trajectories(run):
    """For each agent of each finished episode, its steps' times and rewards, and its last row."""
    rows_by_agent = {}
    for row in sorted(rows_of(run), key=lambda row: row["time"][0]):
        rows_by_agent.setdefault((row["episode_id"], row["agent"]), []).append(row)
    found = []
    for (_, agent), rows in rows_by_agent.items():
        for row, following in itertools.pairwise(rows):
            assert (row["end"], row["final_obs"]) == ("cut", following["obs"][0])
        if rows[-1]["end"] != "cut":
            steps = [step for row in rows for step in zip(row["time"], row["reward"], strict=True)]
            last = rows[-1]
            assert last["episode_length"] == len(steps)
            found.append((agent, tuple(steps), last["end"], last["episode_return"]))
    return set(found)


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_an_action_earns_all_rewards_until_the_next_turn(tmp_path, steps):
    rewards = [{"a": 1}, {"a": 10, "b": 2}, {"a": 100}, {"a": 5, "b": -5}]
    settings = (TOGETHER, f"rollout.steps={steps}", "iterations=9")
    train(game_config("Scripted", *settings, movers=list("abba"), rewards=rewards), tmp_path)
    assert trajectories(tmp_path) == {
        ("a", ((0, 111), (3, 5)), "terminated", 116),
        # The loser's last reward comes with the winner's move.
        ("b", ((1, 2), (2, -5)), "terminated", -3),
    }


def test_a_player_that_is_out_earns_nothing_more(tmp_path):
    rewards = [{}, {"a": -1}, {}, {"a": 9, "b": 1, "c": -2}]
    script = {"movers": list("abcb"), "rewards": rewards, "leaves_after": {"a": 2}}
    summary = train(game_config("Scripted", TOGETHER, **script), tmp_path)
    assert trajectories(tmp_path) == {
        ("a", ((0, -1),), "terminated", -1),
        ("b", ((1, 0), (3, 1)), "terminated", 1),
        ("c", ((2, -2),), "terminated", -2),
    }
    assert summary["eval_return"] == pytest.approx(-2 / 3)


def test_agents_join_and_leave(tmp_path):
    summary = train(game_config("Shifts"), tmp_path)
    assert trajectories(tmp_path) == {
        ("worker_0", ((0, 1), (1, 2)), "terminated", 3),
        ("worker_1", ((1, 2), (2, 3), (3, 4)), "truncated", 9),
    }
    assert summary["eval_return"] == 6  # Worker 2 never came, and so does not count.
    assert summary["eval_info"] == {
        "info.agent_return.worker_0": 3,
        "info.agent_return.worker_1": 9,
        "info.policy_mean_return.worker": 6,
        "info.summed_return": 12,
    }
    line = metrics(tmp_path)[0]
    assert (line["episodes"], line["episode_return"], line["episode_length"]) == (4, 6, 4)
    assert (line["steps"], line["info.summed_return"]) == (4 * 9, 12)


def test_players_that_a_game_drops_at_once_are_still_truncated(tmp_path):
    train(game_config("Abrupt", TOGETHER, movers=list("ab"), rewards=[{}, {"a": 3}]), tmp_path)
    assert trajectories(tmp_path) == {
        ("a", ((0, 3),), "truncated", 3),
        ("b", ((1, 0),), "truncated", 0),
    }


def test_a_time_limit_truncates_all_agents(tmp_path):
    script = {"movers": list("abab"), "rewards": [{"a": 1}, {"a": 2, "b": 4}, {"b": 8}, {"a": 99}]}
    train(game_config("Scripted", TOGETHER, "env.max_episode_steps=3", **script), tmp_path)
    assert trajectories(tmp_path) == {
        ("a", ((0, 3), (2, 0)), "truncated", 3),
        ("b", ((1, 12),), "truncated", 12),
    }


def test_each_empty_batch_has_a_file_of_its_own(tmp_path, caplog):
    # No step is complete before the third move.
    script = {"movers": list("abcabc"), "rewards": [{}] * 6}
    train(game_config("Scripted", TOGETHER, "rollout.steps=1", "iterations=9", **script), tmp_path)
    assert [line["steps"] for line in metrics(tmp_path)] == [0, 0, 4, 4, 4, 12, 0, 0, 4]
    assert len(list((tmp_path / "rollouts").iterdir())) == 9
    assert "missing" not in caplog.text


def test_a_narrower_policy_is_padded_and_its_observations_are_copied(tmp_path):
    train_to(1, game_config("Signals"), tmp_path)
    speaker, listener = rows_of(tmp_path)[:2]
    assert (speaker["policy"], listener["policy"]) == ("speaker", "listener")
    word = speaker["action"][0]
    assert listener["obs.value"] == [[0, 0, 0], [float(n == word) for n in range(3)]]
    assert speaker["obs.value"] == [[0, 0, 0]] * 2
    assert speaker["obs.time"] == [[0], [1]]


@pytest.mark.parametrize("game", ["Motley", "Signals", "Stones"])
@pytest.mark.parametrize("model", ["model.memory=null", "model.memory=lstm"])
def test_an_update_sees_the_steps_as_they_were_played(tmp_path, game, model):
    still = ("algorithm.learning_rate=1e-12", "model.normalize_observations=false")
    train_to(3, game_config(game, model, *still), tmp_path)
    assert all(line["approx_kl"] < 1e-9 < line["grad_norm"] for line in metrics(tmp_path))


def test_a_step_that_waits_for_the_next_batch_keeps_its_probability(tmp_path):
    settings = ("rollout.steps=1", "multi_agent.opponents=current", "storage.keep_checkpoints=9")
    train_to(
        5, game_config("Stones", "iterations=5", "algorithm.learning_rate=0.1", *settings), tmp_path
    )
    batch = Batch.read(tmp_path / "rollouts/000005.arrow")
    earlier = load_policy(tmp_path, checkpoint=3)
    logits, _ = earlier.step([batch.steps["obs"], batch.steps["action_mask"]], [])
    log_probs, _ = earlier.distribution.assess(logits, batch.steps["action"])
    waited = batch.steps["time"] == 3
    assert waited.any()
    torch.testing.assert_close(log_probs[waited], batch.steps["log_prob"][waited])
