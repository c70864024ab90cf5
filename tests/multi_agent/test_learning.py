"""Small games whose best play is known, and the defaults that find it."""

import numpy as np
import pytest
from below_flow import train
from builders import BOTH_PATHS, CUDA
from runs import IN_PROCESS, metrics
from small_tasks.games import game_config

from rllib_lite import load_config, load_policy

LONGER = ("rollout.envs=16", "rollout.steps=16", "algorithm.minibatch_size=64")


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("critic", ["own", "central"])
def test_a_team_learns_to_signal_from_its_shared_reward(tmp_path, critic, device):
    settings = ("iterations=30", "algorithm.learning_rate=0.01", f"multi_agent.critic={critic}")
    config = game_config(
        "Signals", *LONGER, *settings, "evaluation.final_episodes=40", f"learner.device={device}"
    )
    summary = train(config, tmp_path)
    assert summary["eval_return"] == 1
    assert summary["compared_with"]["random"]["result"] == "better"
    speaker = load_policy(tmp_path, "speaker")
    listener = load_policy(tmp_path, "listener")
    for coin in (0, 1):
        word = speaker.act({"coin": coin, "time": np.zeros(1)})
        assert listener.act(np.eye(3)[word]) == coin


@BOTH_PATHS
@pytest.mark.parametrize("has_state", [True, False])
def test_a_central_critic_sees_what_an_agent_does_not(tmp_path, has_state, path):
    settings = (*LONGER, "iterations=6", "algorithm.gamma=0", "algorithm.learning_rate=0.01", path)
    explained = {}
    for critic in ("own", "central"):
        config = game_config(
            "Weather", *settings, f"multi_agent.critic={critic}", has_state=has_state
        )
        train(config, tmp_path / critic)
        explained[critic] = metrics(tmp_path / critic)[-1]["policy.blind.explained_variance"]
    assert explained["own"] < 0.01
    assert explained["central"] > 0.9


def test_the_defaults_find_the_best_moves_of_a_turn_based_game(tmp_path):
    # The defaults train and evaluate for longer, which this small game does not need.
    shorter = ("iterations=30", "evaluation={every: null, episodes: 2}")
    config = load_config({}, "env.id=games.stones:Stones", *shorter, *IN_PROCESS)
    summary = train(config, tmp_path)
    policy = load_policy(tmp_path)
    for stones in range(1, 22):
        move = policy.act(stones, action_mask=np.array([1, 2, 3]) <= stones)
        assert stones % 4 in (0, move), stones
    assert {each["result"] for each in summary["compared_with"].values()} == {"better"}
