"""An address works wherever a run directory does."""

import json
import shutil
from pathlib import Path

import duckdb
import polars
import pyarrow.dataset as ds
import pytest
from below_flow import evaluate, retrain, train, train_to
from runs import cli, dial, metrics, off_policy, offline, small
from stores.objects import client, contents, download, upload
from stores.servers import SECRET, arrow_client

from rllib_lite import flows, load_policy
from rllib_lite.errors import InputError, LeaseLostError
from rllib_lite.hosting.run_names import find_run
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.exports import export_run
from rllib_lite.jobs.stored_runs import latest_run
from rllib_lite.pipeline.opening import open_run
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History
from rllib_lite.storage.places import place
from rllib_lite.storage.s3 import tail


def test_a_run_goes_on_wherever_it_is_copied(bucket, tmp_path, digest, monkeypatch):
    monkeypatch.setattr(tail, "LONGEST_BYTES", 2000)
    train_to(1, small(), tmp_path / "first")
    train_to(3, small(), upload(tmp_path / "first", f"{bucket}/a"))
    assert any(name.startswith("journal/") for name in contents(f"{bucket}/a"))
    train_to(5, small(), download(f"{bucket}/a", tmp_path / "second"))
    shutil.rmtree(tmp_path / "cache")
    summary = train(small(), upload(tmp_path / "second", f"{bucket}/b"))
    assert (summary["weights_digest"], summary["run_dir"]) == (digest, f"{bucket}/b")
    assert len(metrics(download(f"{bucket}/b", tmp_path / "third"))) == 6

    next((tmp_path / "third/journal").iterdir()).unlink()
    with pytest.raises(InputError, match=r"journal.jsonl is damaged: .* is missing"):
        History.of(tmp_path / "third")


def test_a_stored_run_is_used_in_place(bucket, tmp_path, digest, s3_port):
    run = f"{bucket}/run"
    config = small("loggers=tensorboard", "storage.keep_rollouts=4")
    assert train(config, Path(run))["weights_digest"] == digest
    stored = contents(run)
    assert sum(name.startswith("rollouts/") for name in stored) == 4
    assert any(name.startswith("tensorboard/") for name in stored)
    assert not any(
        SECRET.encode() in content or name.startswith(".scratch")
        for name, content in stored.items()
    )
    shutil.rmtree(tmp_path / "cache")

    assert load_policy(run, best=True).act([0, 0, 0, 0]) in (0, 1)
    assert place(evaluate(run, 2, workers=0)["results"]).is_file()
    assert export_run(Path(run), tmp_path / "policy.pt2")["iteration"] == 6
    assert write_report([place(bucket)], place(f"{bucket}/report.html"))["runs"] == 1
    assert train(offline(run), f"{bucket}/cloned")["iteration"] == 2
    for index, origin in enumerate((run, f"{run}/checkpoints/000006/state.safetensors")):
        assert train_to(0, small(), f"{bucket}/{index}", origin)["weights_digest"] == digest
    with open_run(config, run) as opened:
        file = opened.progress.batches[0]
        assert opened.path(file).read_bytes() == stored[file.path]
    assert (
        polars.scan_ipc(f"{run}/rollouts/*.arrow", storage_options={"aws_allow_http": "true"})
        .select(polars.col("reward").list.len().sum())
        .collect()
        .item()
        == 4 * 96
    )
    if shutil.which("weed"):  # Arrow asks more of a store than the stand-in has.
        rollouts = ds.dataset(
            f"{run[5:]}/rollouts", format="arrow", filesystem=arrow_client(s3_port)
        )
        assert duckdb.from_arrow(rollouts).sum("len(reward)").fetchall() == [(4 * 96,)]


def test_a_run_in_a_bucket_is_a_baseline(bucket):
    short = ("iterations=1", "evaluation.final_episodes=4")
    other = train(small(*short, "model.hidden=[8]"), f"{bucket}/other")
    summary = train(small(*short, f"evaluation.baseline={bucket}/other"), f"{bucket}/run")
    assert summary["compared_with"]["baseline"]["score"] == pytest.approx(other["eval_return"])


def test_damage_in_the_bucket_is_remade_and_a_window_is_read_again(bucket, tmp_path, caplog):
    config = off_policy("dqn")
    whole = train(config, tmp_path / "whole")
    train_to(5, config, bucket)
    stored = contents(bucket)["rollouts/000005.arrow"]
    client(bucket).put("rollouts/000005.arrow", stored[:-9] + b"123456789")
    assert train(config, bucket)["weights_digest"] == whole["weights_digest"]
    assert "000005.arrow does not match its digest" in caplog.text


def test_a_refused_run_can_be_corrected_and_other_objects_are_left_alone(bucket):
    with pytest.raises(InputError, match="does not exist"):
        train(small("env.problems=none.csv"), f"{bucket}/a")
    assert train(small("iterations=1"), f"{bucket}/a")["iteration"] == 1
    client(bucket).put("notes/a.txt", b"mine")
    with pytest.raises(InputError, match="holds other files"):
        train(small(), bucket)
    with pytest.raises(InputError, match="only run directories are read from a bucket"):
        train(offline(f"{bucket}/notes/a.txt"), f"{bucket}/b")


def test_champions(bucket, tmp_path, monkeypatch, prefect):
    job = f"{bucket}/nightly"
    (tmp_path / "flipped").touch()
    first = retrain(dial(tmp_path, "algorithm.learning_rate=1e-3"), job)
    (tmp_path / "flipped").unlink()
    second = retrain(dial(tmp_path, "iterations=12"), job, keep_runs=1)
    assert (first["event"], second["event"]) == ("promoted", "promoted")
    assert str(History.of(second["champion_path"]).storage.root) == f"{job}/champions/000002"
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", bucket)
    assert str(latest_run()) == f"{job}/champion"
    Job.of(f"{job}/champion").roll_back(None)
    for champion in (f"{job}/champion", download(job, tmp_path / "copy") / "champion"):
        assert History.of(champion).storage.root.name == "000001"
    assert str(find_run("nightly/champion", "name").run_dir) == f"{job}/champion"
    assert str(latest_run()) == f"{job}/candidates/000002"


@pytest.mark.slow
def test_the_commands_and_a_sweep(bucket, prefect):
    config = small("iterations=2", "evaluation.every=null")
    swept = flows.sweep(config, {}, [0, 1], bucket)
    assert (swept["failed"], swept["report"]) == (0, f"{bucket}/report.html")
    run = swept["members"][0]["run_dir"]
    assert f"files       {run}\n" in cli("show", run).stdout
    done = cli(
        "train", f"{run}/config.yaml", "iterations=3", "--run-dir", run, "--json", env=prefect
    )
    assert json.loads(done.stdout)["iteration"] == 3, done.stderr


def test_a_sweep_that_has_lost_its_lease_begins_no_member(bucket, prefect, monkeypatch):
    def frozen_meanwhile(run, name):
        client(bucket).put(".lock", b"{}")

    monkeypatch.setattr("rllib_lite.flows.members.train_open_run", frozen_meanwhile)
    with pytest.raises(LeaseLostError):
        flows.sweep(small(), {}, [0, 1], bucket)
    assert len({name.partition("/")[0] for name in contents(bucket)} - {".lock"}) == 1
