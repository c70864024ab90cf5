"""Which run trained last, wherever in the runs folder it lies."""

import errno
import os
import shutil

import pytest
from below_flow import retrain, train
from runs import brief

from rllib_lite.errors import InputError
from rllib_lite.jobs.stored_runs import latest_run, stored_runs

CONFIG = brief("toy_envs:Counter")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", str(tmp_path))
    return tmp_path


def test_a_run_in_a_folder_counts_and_writing_to_an_older_one_does_not(runs):
    with pytest.raises(InputError, match="train one first"):
        latest_run()
    train(CONFIG, runs / "old")
    train(CONFIG, runs / "team/alice")
    shutil.copytree(runs / "old", runs / "copy", copy_function=shutil.copy)
    (runs / "old/journal.jsonl").touch()
    assert latest_run() == runs / "team/alice"
    assert {run.name for run in stored_runs()} == {"old", "copy", "alice"}


def test_a_promoted_candidate_is_the_champion_and_a_rejected_one_is_not(runs):
    assert retrain(CONFIG, runs / "job")["event"] == "promoted"
    assert latest_run() == runs / "job/champion"
    assert retrain(CONFIG, runs / "job")["event"] == "rejected"
    assert latest_run() == runs / "job/candidates/000002"


def test_a_folder_that_cannot_be_read_is_passed_over(runs, monkeypatch):
    train(CONFIG, runs / "mine")
    (runs / "lost+found").mkdir()
    stat = os.stat

    def refusing(path, **options):  # No permission stops root, as whom the tests may run.
        if "lost+found/" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refusing)
    assert latest_run() == runs / "mine"
