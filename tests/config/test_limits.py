"""Oversized inputs are refused, by a process that has little time and memory."""

import resource
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from below_flow import train
from runs import brief, cli, metrics

from rllib_lite.agents.chunks import MOST_INFO_KEYS
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.data import Batch

ENV = "env:\n  id: CartPole-v1\n  kwargs:\n"
MERGES = "".join(f"    a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30))
CONFIGS = {
    "merge keys": (ENV + "    a0: &a0 {x: 1}\n" + MERGES, "env.kwargs.a15", "100,000 values"),
    "aliased text": (
        ENV + f"    text: &text {'x' * 300_000}\n    many: [{'*text, ' * 20_000}]\n",
        "env.kwargs.many",
        "4,000,000 characters",
    ),
    "critics": (
        "env: {id: Pendulum-v1}\nalgorithm: {type: sac, critic_hidden: [90000, 90000, 90000]}\n",
        "algorithm.critic_hidden",
        "this machine has",
    ),
}


def limit_resources():
    """Seconds of the processor and not of the clock, so that a busy machine fails no test."""
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))


@pytest.mark.parametrize("name", CONFIGS)
def test_an_oversized_config_names_the_setting_and_the_limit(tmp_path, name):
    text, setting, limit = CONFIGS[name]
    (tmp_path / "a.yaml").write_text(text)
    done = cli("train", "a.yaml", "--dry-run", cwd=tmp_path, preexec_fn=limit_resources)
    assert done.returncode == 2, done.stderr
    assert setting in done.stderr
    assert limit in done.stderr


def test_merge_keys_and_aliases_still_work():
    text = "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: *a"
    assert parse_yaml(text, "a") == {
        "a": {"x": 1, "y": 2},
        "b": {"x": 1, "y": 3},
        "c": {"x": 1, "y": 2},
    }


def test_a_new_info_key_at_every_step_is_left_out(tmp_path, caplog):
    sizes = ("iterations=1", "rollout.steps=512", "evaluation.final_episodes=400")
    summary = train(brief("users_code:NewKeys", *sizes), tmp_path)
    info = Batch.read(tmp_path / "rollouts/000001.arrow").rows["info"]
    assert len(info.keys()) == MOST_INFO_KEYS + 1
    assert info["keys_left_out"].sum() == 1024 - (MOST_INFO_KEYS - 1)
    assert metrics(tmp_path)[0]["info.stock"] == summary["eval_info"]["info.stock"] == 2
    results = pq.read_table(next(Path(tmp_path).glob("evaluations/*-400-*")))
    assert len([name for name in results.column_names if "info." in name]) == MOST_INFO_KEYS + 1
    assert caplog.text.count("the rest are left out") == 1
