"""The whole flow on a real Prefect server, with its workers in this process."""

import json

import gymnasium as gym
import pyarrow.parquet as pq
import pytest
from prefect import Flow
from runs import metrics, small, task_states

from rllib_lite import load_policy
from rllib_lite.data import Batch
from rllib_lite.errors import EnvError, InputError
from rllib_lite.flows import train

pytestmark = pytest.mark.usefixtures("prefect")


def grouped(*overrides):
    return small(*overrides, recipe="cartpole-grpo")


def test_a_run_leaves_its_files_and_shows_its_stages_as_tasks(tmp_path):
    assert isinstance(train, Flow)
    state = train(grouped(), run_dir=tmp_path, return_state=True)
    summary, lines = state.result(), metrics(tmp_path)
    assert (summary["status"], summary["iteration"]) == ("finished", 6)
    assert [line["iteration"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["eval_return"] is not None for line in lines] == [False, True] * 3
    batches = [Batch.read(path) for path in sorted(tmp_path.glob("rollouts/*.arrow"))]
    assert summary["env_steps"] == sum(batch.num_steps for batch in batches)
    assert summary["train_seconds"] == pytest.approx(sum(m["seconds"] for m in lines), abs=0.01)
    final = pq.read_table(tmp_path / "evaluations/000006-3-episodes.parquet")
    assert summary["eval_return"] == pytest.approx(final["return"].to_numpy().mean())
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")

    states = task_states(state)
    first = ["provision", "initialize", "collect 1", "persist 1", "filter 1", "train 1"]
    assert list(states)[:6] == first
    assert {"evaluate 6", "release"} <= set(states)
    assert set(states.values()) == {"Completed"}


def test_the_seed_decides_the_weights_and_blocks_change_nothing(tmp_path, monkeypatch):
    digest = train(small(), tmp_path / "blocks")["weights_digest"]
    assert train(small("seed=1"), tmp_path / "other")["weights_digest"] != digest
    monkeypatch.setattr("rllib_lite.runtime.run.QUICK_SECONDS", 0)
    state = train(small(), tmp_path / "tasks", return_state=True)
    assert "train 6" in task_states(state)
    assert state.result()["weights_digest"] == digest
    for path in (tmp_path / "blocks").glob("rollouts/*"):
        assert path.read_bytes() == (tmp_path / "tasks/rollouts" / path.name).read_bytes()


def test_the_loaded_policy_repeats_the_final_evaluation(tmp_path):
    train(small("env.id=Pendulum-v1"), tmp_path)
    policy, env = load_policy(tmp_path), gym.make("Pendulum-v1")
    episode = pq.read_table(tmp_path / "evaluations/000006-3-episodes.parquet").to_pylist()[1]
    obs, total = env.reset(seed=episode["seed"])[0], 0
    for _ in range(episode["length"]):
        obs, reward, *_ = env.step(policy.act(obs))
        total += reward
    assert total == pytest.approx(episode["return"], rel=1e-3)


def test_every_verdict_is_stored_and_only_kept_groups_are_trained_on(tmp_path):
    config = grouped(
        "iterations=1", "filter.ratio=0.5", "algorithm.minibatch_size=1", "algorithm.epochs=1"
    )
    train(config, tmp_path)
    groups = pq.read_table(tmp_path / "groups/000001.parquet").sort_by("score").to_pydict()
    assert groups["verdict"] == ["ranked_out"] * 2 + ["kept"] * 2
    batch = Batch.read(tmp_path / "rollouts/000001.arrow")
    rows = [group in groups["group_id"][2:] for group in batch.rows["group_id"].tolist()]
    assert metrics(tmp_path)[0]["updates"] == batch[rows].num_steps


def test_dynamic_sampling_collects_until_enough_groups_pass_or_the_cap(tmp_path):
    lottery = ("env.id=toy_envs:Lottery", "iterations=2", "rollout.group_size=16", "filter.ratio=1")
    for name, cap, rounds in (("enough", 5, 3), ("capped", 2, 2)):
        train(grouped(*lottery, "filter.min_groups=3", f"filter.max_rounds={cap}"), tmp_path / name)
        for line in metrics(tmp_path / name):
            assert (line["rounds"], line["groups"], line["groups_kept"]) == (
                rounds,
                4 * rounds,
                rounds,
            )
        assert len(list((tmp_path / name).glob("rollouts/*.arrow"))) == 2 * rounds


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        ({"reward": 1}, "every episode succeeds"),
        ({"reward": 0}, "every episode fails"),
        ({"reward": -1, "success": True}, "every episode succeeds"),
        ({"reward": 1, "success": False}, "every episode fails"),
    ],
)
def test_empty_selections_skip_the_update_and_then_stop_the_run(tmp_path, kwargs, reason):
    config = grouped(
        "env.id=toy_envs:Counter", f"env.kwargs={json.dumps(kwargs)}", "filter.max_skips=2"
    )
    summary = train(config, tmp_path)
    assert (summary["status"], summary["iteration"]) == ("stopped", 2)
    assert reason in summary["reason"]
    assert [(line["skipped"], line["updates"]) for line in metrics(tmp_path)] == [(True, 0)] * 2
    assert train(config, tmp_path) == summary


def test_an_environment_that_always_raises_is_retried_and_then_fails_the_run(tmp_path, caplog):
    config = small("env.id=toy_envs:Broken", "env.kwargs.how=raises", "faults.retries=2")
    with pytest.raises(EnvError, match=r"(?s)collector rank 0.*seed \d+.*toy_envs.py.*is closed"):
        train(config, tmp_path)
    assert caplog.text.count("collect 1 failed, and is tried again") == 2


def test_a_fault_of_the_input_is_not_retried(tmp_path, caplog):
    config = small("env.id=toy_envs:Broken", "env.kwargs.how=late-shape")
    state = train(config, tmp_path, return_state=True)
    with pytest.raises(InputError, match="observation_space says"):
        state.result()
    assert "tried again" not in caplog.text
    assert task_states(state)["release"] == "Completed"
