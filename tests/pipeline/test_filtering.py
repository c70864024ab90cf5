"""The group filter in a run, and what the run stores of it."""

import json

import pyarrow.parquet as pq
import pytest
from below_flow import train
from runs import metrics, small

from rllib_lite.data import Batch


def grouped(*overrides):
    return small(*overrides, recipe="cartpole-grpo")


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
