"""Stopping early, steering, and the loggers that follow a run over its attempts."""

import json
import shutil

import pytest
from below_flow import train, train_to
from runs import metrics, small

from rllib_lite.errors import InputError
from rllib_lite.storage.history import History

COUNTER = ("env.id=toy_envs:Counter", "iterations=9")
"""Every evaluation, after iterations 2, 4 and so on, gives 3."""
FLAT = "algorithm.learning_rate_schedule=constant"


@pytest.mark.parametrize(
    ("rule", "iteration", "reason"),
    [
        ("stop.eval_return=3", 2, "gave 3, and stop.eval_return is 3"),
        ("stop.eval_success=1", 2, "gave 1, and stop.eval_success is 1"),
        ("stop.seconds=1e-9", 1, "stop.seconds is 1e-09"),
        ("stop.patience=2", 6, "2 evaluations in a row"),
    ],
)
def test_a_rule_finishes_a_run_until_it_is_lifted(tmp_path, rule, iteration, reason):
    config = small(*COUNTER, "env.success_return=3", rule)
    summary = train(config, tmp_path)
    assert (summary["status"], summary["iteration"]) == ("finished", iteration)
    assert reason in summary["reason"]
    assert train(config, tmp_path) == summary
    lifted = train(small(*COUNTER, "env.success_return=3", "stop.eval_return=3.1"), tmp_path)
    assert (lifted["iteration"], lifted["reason"]) == (9, None)


def test_a_rule_that_could_never_be_met_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"evaluation.every is null"):
        small("stop.patience=2", "evaluation.every=null")
    with pytest.raises(InputError, match=r"stop.eval_success needs success"):
        train(small(*COUNTER, "stop.eval_success=0.5"), tmp_path)


def test_a_remade_iteration_has_the_values_of_its_time(tmp_path, caplog):
    def at(rate, *more):
        return small(FLAT, f"algorithm.learning_rate={rate}", "storage.keep_checkpoints=9", *more)

    train_to(2, at(0.01), tmp_path)
    train_to(4, at(0.02, "algorithm.epochs=1"), tmp_path)
    assert "From iteration 3 on, the run is steered: algorithm.epochs was 2, now 1" in caplog.text
    whole = train(last := at(0.03, "iterations=5"), tmp_path)
    assert [(line["learning_rate"], line["updates"]) for line in metrics(tmp_path)] == [
        *[(0.01, 6)] * 2,
        *[(0.02, 3)] * 2,
        (0.03, 6),
    ]
    for iteration in range(2, 6):
        shutil.rmtree(tmp_path / f"checkpoints/{iteration:06}")
    assert train(last, tmp_path)["weights_digest"] == whole["weights_digest"]
    assert [steer.iteration for steer in History.of(tmp_path).inputs.steering] == [3, 5]


def test_remade_schedules_span_the_length_of_their_time(tmp_path):
    train(small("iterations=2"), tmp_path)
    digest = train(small("iterations=3"), tmp_path)["weights_digest"]
    shutil.rmtree(tmp_path / "checkpoints")
    assert train(small("iterations=3"), tmp_path)["weights_digest"] == digest


def test_steering_takes_a_named_run_that_has_more_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, other = train_to(1, small())["run_dir"], small("algorithm.entropy_coef=0.1")
    assert train_to(0, other)["run_dir"] != folder
    train(other, folder)
    with pytest.raises(InputError, match=r"steered since: algorithm.entropy_coef was 0.1, now 0.0"):
        train(small())
    with pytest.raises(InputError, match="has ended, with other settings"):
        train(small(), folder)


def test_a_full_disk_is_relieved_on_the_same_run(tmp_path):
    train_to(4, small(), tmp_path)
    train_to(4, small("storage.keep_rollouts=1", "storage.compression=zstd"), tmp_path)
    assert [path.name for path in tmp_path.glob("rollouts/*")] == ["000004.arrow"]


def in_three_attempts(logger, folder):
    """The logger is off at first, and the last attempt remakes two iterations."""
    own = ("env.id=simulators:Car", "evaluation.every=null")
    train(small(*own, "iterations=2"), folder)
    train(small(*own, "iterations=4", f"loggers={logger}"), folder)
    for iteration in (3, 4):
        shutil.rmtree(folder / f"checkpoints/{iteration:06}")
    train(small(*own, "iterations=6", f"loggers={logger}"), folder)
    return [(line["env_steps"], line["info.cost.fuel"]) for line in metrics(folder)]


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    expected = in_three_attempts("mlflow", tmp_path / "run")
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("cartpole-ppo").experiment_id])
    found = client.get_metric_history(run.info.run_id, "info.cost.fuel")
    assert sorted((one.step, one.value) for one in found) == expected
    assert (run.info.status, run.data.params["env.id"]) == ("FINISHED", "simulators:Car")
    assert "logger" not in caplog.text


def test_a_store_that_fails_costs_no_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://at-all")
    assert train(small("iterations=1", "loggers=mlflow"), tmp_path)["status"] == "finished"
    assert caplog.text.count("The logger mlflow failed") == 1


def test_wandb_has_one_run_with_each_step_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    expected = in_three_attempts("wandb", tmp_path / "run")
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    lines = [line for path in files for line in wandb_history(path)]
    assert [(line["_step"], line["info.cost.fuel"]) for line in lines] == expected
    assert "logger" not in caplog.text


def wandb_history(path):
    """A header of 7 bytes, and records that are framed as in LevelDB's log."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            if items := Record.FromString(record).history.item:
                yield {one.key or one.nested_key[0]: json.loads(one.value_json) for one in items}
            record = b""
