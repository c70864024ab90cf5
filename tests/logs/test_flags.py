"""Episodes end where the library that wrote the table meant them to."""

import pytest
from below_flow import train
from runs import metrics, offline

TERMINATED_THEN_TRUNCATED = [([1, 2, 3], "terminated"), ([5, 6, 7], "truncated")]


def episodes(pieces):
    return [(piece.obs[0][:, 0].tolist(), piece.end) for piece in pieces]


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param(
            "eps_id,obs,actions,rewards,new_obs,terminateds,truncateds "
            "a1,1,0,1,2,False,False a1,2,0,1,3,True,False "
            "b2,5,0,1,6,False,False b2,6,0,1,7,False,True",
            id="RLlib",
        ),
        pytest.param(
            "eps_id,t,obs,actions,rewards,new_obs,dones,terminateds,truncateds,action_prob "
            "8,1,6,0,1,7,1,0,1,0.5 7,1,2,0,1,3,1,1,0,0.5 "
            "8,0,5,0,1,6,0,0,0,0.5 7,0,1,0,1,2,0,0,0,0.5",
            id="RLlib's old API",
        ),
        pytest.param(
            "observations,next_observations,actions,rewards,dones,timeouts "
            "[1.],[2.],[0],1,0.0,0.0 [2.],[3.],[0],1,1.0,0.0 "
            "[5.],[6.],[0],1,0.0,0.0 [6.],[7.],[0],1,1.0,1.0",
            id="Stable-Baselines3",
        ),
        pytest.param(
            "observations,next_observations,actions,rewards,terminals,timeouts,infos/qpos "
            "1,2,0,1,0,0,9 2,3,0,1,1,0,9 5,6,0,1,0,0,9 6,7,0,1,0,1,9",
            id="D4RL",
        ),
        pytest.param(
            "episode_id,observations,actions,rewards,terminations,truncations "
            "0,1,0,0,0,0 0,2,1,1,1,0 0,3,0,0,0,0 1,5,0,0,0,0 1,6,1,1,0,1 1,7,0,0,0,0",
            id="Minari",
        ),
    ],
)
def test_the_names_of_other_libraries(write, read_pieces, caplog, lines):
    assert episodes(read_pieces(write(*lines.split()))) == TERMINATED_THEN_TRUNCATED
    assert "terminated" not in caplog.text
    assert "missing" not in caplog.text


def test_episode_starts_marks_the_first_step(write, read_pieces, caplog):
    path = write(
        "observations,actions,rewards,episode_starts", "1,0,1,1", "2,0,1,0", "5,0,1,1", "6,0,1,0"
    )
    assert episodes(read_pieces(path)) == [([1, 2, 2], "terminated"), ([5, 6], "cut")]
    assert "the row before each episode_starts counts as terminated" in caplog.text


@pytest.mark.parametrize(
    ("flag", "value", "end"), [("truncated", 1, "truncated"), ("terminated", 0, "cut")]
)
def test_an_end_flag_counts_above_episode_starts(write, read_pieces, flag, value, end):
    path = write(
        f"obs,action,reward,episode_starts,{flag}", "1,0,1,1,0", f"2,0,1,0,{value}", "5,0,1,1,0"
    )
    assert episodes(read_pieces(path)) == [([1, 2], end)]


def test_a_missing_start_flag_joins_no_episodes(write, read_pieces):
    path = write("obs,action,reward,episode_starts", "1,0,1,1", "2,0,1,0", "5,0,1,", "6,0,1,0")
    assert episodes(read_pieces(path)) == [([1, 2], "cut")]


@pytest.mark.parametrize(
    ("name", "value", "is_warned_of"),
    [
        ("is_done", "true", True),
        ("isTerminal", "1", True),
        ("episode_end", "1", True),
        ("TimeLimit.truncated", "0", True),
        ("game_over", "yes", True),
        ("shift_end", "17:00", False),
        ("price_last", "3.5", False),
        ("weekend", "1", False),
    ],
)
def test_an_unused_end_flag_gets_a_warning(write, read_pieces, caplog, name, value, is_warned_of):
    read_pieces(write(f"obs,action,reward,terminated,{name}", f"1,0,1,1,{value}"))
    assert ("looks like an end flag" in caplog.text) == is_warned_of


def test_a_flag_that_is_named_gets_no_warning(write, read_pieces, caplog):
    read_pieces(write("obs,action,reward,is_done", "1,0,1,1"), terminated="is_done")
    assert "looks like an end flag" not in caplog.text


def test_iql_learns_the_value_of_episodes_that_rllib_terminated(write, tmp_path):
    """Two steps pay 1 each, so their values are 1.9 and 1. Without the flag both would near 10."""
    lines = ["eps_id,obs,actions,rewards,new_obs,terminateds,truncateds"]
    for episode in range(100):
        lines.append(f"{episode},0,{episode % 2},1,1,False,False")
        lines.append(f"{episode},1,{episode % 2},1,1,True,False")
    settings = "gamma=0.9 tau=0.1 updates=150 learning_rate=0.01 critic_hidden=[16]"
    overrides = [f"algorithm.{setting}" for setting in settings.split()]
    train(offline(write(*lines), *overrides, name="iql"), tmp_path / "run")
    assert metrics(tmp_path / "run")[-1]["value"] == pytest.approx(1.45, abs=0.1)
