"""What a release stored opens in every later one. Never regenerate a sample: add one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from rllib_lite import load_config, load_policy
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.flows import evaluate, retrain, train
from rllib_lite.runtime.champions import Job
from rllib_lite.runtime.history import History

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.fixture(params=EXPECTED)
def sample(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / "run"), EXPECTED[request.param]


def test_every_file_opens(sample):
    run_dir, expected = sample
    summary = History.of(run_dir).summary()
    assert (summary["status"], summary["weights_digest"]) == ("finished", expected["digest"])
    batches = [Batch.read(path) for path in run_dir.glob("rollouts/*")]
    assert sum(batch.num_steps for batch in batches) == summary["env_steps"] == expected["steps"]
    assert all(len(pq.read_table(path)) for path in run_dir.rglob("*.parquet"))
    policy = load_policy(run_dir)
    obs = policy.tree.unflatten([leaf.empty() + 0.5 for leaf in policy.tree.leaves])
    np.testing.assert_allclose(policy.act(obs), expected["action"], atol=1e-5)


def test_a_stored_run_is_evaluated_and_goes_on(sample, prefect):
    run_dir, expected = sample
    assert evaluate(run_dir, episodes=2)["mean_return"] == pytest.approx(expected["return"], 1e-4)
    first = (run_dir / "metrics.jsonl").read_text()
    assert train(load_config(run_dir / "config.yaml", "iterations=3"), run_dir)["iteration"] == 3
    assert (run_dir / "metrics.jsonl").read_text().startswith(first)


def test_a_stored_job_is_rolled_back_and_ticks_on(tmp_path, prefect):
    job = Job.of(shutil.copytree(SAMPLES / "job-v1", tmp_path / "job", symlinks=True))
    assert [entry.event for entry in job.read().history] == ["promoted", "promoted"]
    assert load_policy(job.root / "champion").act(0) == 1
    job.roll_back(None)
    assert load_policy(job.root / "champion").act(0) == 0
    assert retrain(load_config(job.champion(2) / "config.yaml"), job.root)["tick"] == 3


def test_a_stored_language_run_opens_and_goes_on(tmp_path, monkeypatch, prefect):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "language-v1", tmp_path / "project"))
    batch = Batch.read(Path("run/rollouts/000002.arrow"))
    assert all("Pick a door." in text for text in batch.text["transcript"])
    assert 0 < batch.steps["loss_mask"].sum() < batch.num_steps
    stored = History.of("run").summary()
    assert evaluate("run", episodes=2)["mean_return"] == pytest.approx(stored["eval_return"])
    assert train(load_config("run/config.yaml", "iterations=3"), "run")["iteration"] == 3


def test_a_base_model_that_has_moved_is_asked_for_and_found(tmp_path, monkeypatch):
    project = shutil.copytree(SAMPLES / "language-v1", tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is gone; put it back, or work in the folder that now"):
        load_policy(project / "run")
    monkeypatch.chdir(project)
    assert load_policy("run").config.model == str(project / "model")
