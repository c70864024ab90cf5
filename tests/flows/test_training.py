"""The whole flow on a real Prefect server, with its workers in this process."""

import pyarrow.parquet as pq
import pytest
from prefect import Flow
from runs import metrics, small, task_states

from rllib_lite.data import Batch
from rllib_lite.errors import EnvError, InputError
from rllib_lite.flows import train

pytestmark = pytest.mark.usefixtures("prefect")


def grouped(*overrides):
    return small(*overrides, recipe="cartpole-grpo")


def test_a_run_leaves_its_files_and_shows_its_stages_as_tasks(tmp_path):
    assert isinstance(train, Flow)
    state = train(grouped(), run_dir=tmp_path, return_state=True)
    summary = state.result()
    lines = metrics(tmp_path)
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
    first = [
        "provision",
        "initialize",
        "evaluate 0",
        "collect 1",
        "persist 1",
        "filter 1",
        "train 1",
    ]
    assert list(states)[:7] == first
    assert {"evaluate 6", "release"} <= set(states)
    assert set(states.values()) == {"Completed"}


def test_the_seed_decides_the_weights_and_blocks_change_nothing(tmp_path, monkeypatch):
    digest = train(small(), tmp_path / "blocks")["weights_digest"]
    assert train(small("seed=1"), tmp_path / "other")["weights_digest"] != digest
    monkeypatch.setattr("rllib_lite.pipeline.run.QUICK_SECONDS", 0)
    state = train(small(), tmp_path / "tasks", return_state=True)
    assert "train 6" in task_states(state)
    assert state.result()["weights_digest"] == digest
    for path in (tmp_path / "blocks").glob("rollouts/*"):
        assert path.read_bytes() == (tmp_path / "tasks/rollouts" / path.name).read_bytes()


def test_an_environment_that_always_raises_is_retried_and_then_fails_the_run(tmp_path, caplog):
    config = small("env.id=toy_envs:Broken", "env.kwargs.how=raises", "faults.retries=2")
    with pytest.raises(EnvError, match=r"(?s)collector rank 0.*seed \d+.*toy_envs.py.*is closed"):
        train(config, tmp_path)
    assert caplog.text.count("evaluate 0 failed, and is tried again") == 2


def test_a_fault_of_the_input_is_not_retried(tmp_path, caplog):
    config = small("env.id=toy_envs:Scripted", "env.kwargs={at: 5, obs: [0, 0, 0]}")
    state = train(config, tmp_path, return_state=True)
    with pytest.raises(InputError, match="observation_space says"):
        state.result()
    assert "tried again" not in caplog.text
    assert task_states(state)["release"] == "Completed"


def test_a_sources_own_stages_are_tasks_too(tmp_path):
    config = small("iterations=1", "dynamics.rollouts=10", recipe="pendulum-dyna")
    state = train(config, tmp_path, return_state=True)
    assert list(task_states(state))[3:9] == [
        f"{stage} 1" for stage in ("collect", "persist", "filter", "fit", "imagine", "train")
    ]
