"""Retraining jobs, below the flow: comparing, promoting, resuming a tick and rolling back."""

import json
import shutil
import threading

import numpy as np
import pytest
from below_flow import evaluate, retrain, train
from runs import cli, dial

from rllib_lite import load_policy
from rllib_lite.errors import BusyError, InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.comparison import compare
from rllib_lite.jobs.exports import export_run
from rllib_lite.pipeline.run import Run
from rllib_lite.storage.history import History


def test_the_bound_is_students_for_paired_differences():
    champion = np.array([10.0, 50, 90, np.nan, 30])
    candidate = np.array([11.0, 52, 93, 7, 34])
    # The gains 1, 2, 3, 4 have mean 2.5 and standard error 0.6455. t(3) is 2.353 and 4.541.
    assert compare(candidate, champion, 0.95).lower_bound == pytest.approx(0.981, abs=1e-3)
    assert compare(candidate, champion, 0.99).lower_bound == pytest.approx(-0.431, abs=1e-3)
    assert [compare(candidate, champion, c).promotes for c in (0.95, 0.99)] == [True, False]
    assert not compare(champion, champion, 0.5).promotes
    spoiled = np.array([11.0, 51, np.nan, 7, 31])
    assert compare(spoiled, champion, 0.5).candidate_return == (11 + 51 + 7 + 31) / 4


def test_a_job_from_its_first_champion_to_a_rollback(tmp_path):
    job_dir = tmp_path / "life"
    flipped = tmp_path / "flipped"
    champion = job_dir / "champion"
    config = dial(tmp_path, "algorithm.learning_rate=1e-3")
    flipped.touch()
    assert retrain(config, job_dir)["event"] == "promoted"
    assert load_policy(champion).act(0) == 0
    assert retrain(config, job_dir, skip_unchanged=True)["event"] == "skipped"

    flipped.unlink()
    better = retrain(dial(tmp_path, "iterations=12"), job_dir)
    assert (better["event"], better["verdict"]["episodes"]) == ("promoted", 3)
    assert better["verdict"]["lower_bound"] == pytest.approx(1, abs=1e-6)  # The noise is paired.
    assert History.of(better["run"]).settings["from"].endswith("champions/000001")

    flipped.touch()
    assert retrain(config, job_dir, from_champion=False, keep_runs=1)["event"] == "rejected"
    assert [path.name for path in (job_dir / "candidates").iterdir()] == ["000003"]
    assert load_policy(champion).act(0) == 1
    assert evaluate(champion, 2)["mean_return"] > 1
    with pytest.raises(InputError, match="is a champion, which never changes"):
        train(dial(tmp_path, "iterations=12", "seed=1"), champion)

    moved = shutil.move(job_dir, tmp_path / "moved")
    assert json.loads(cli("rollback", moved, "--json").stdout)["champion"] == 1
    assert load_policy(moved / "champion").act(0) == 0
    assert export_run(moved / "champion", tmp_path / "policy.pt2")["iteration"] == 3
    with pytest.raises(InputError, match=r"no earlier champion. The ticks that promoted: 1, 2"):
        Job.of(moved).roll_back(None)
    Job.of(moved / "champion").roll_back(2)
    shown = cli("show", moved).stdout
    assert "rolled back" in shown
    assert "champion    tick 2" in shown


def test_the_next_tick_finishes_a_dead_one_on_its_own_data_first(tmp_path, monkeypatch):
    problems = tmp_path / "problems.csv"
    problems.write_text("id,x\n1,1\n2,2\n")
    held_out = tmp_path / "held-out.csv"
    held_out.write_text("id,x\n8,1\n9,2\n")
    config = dial(tmp_path, f"env.problems={problems}", f"evaluation.problems={held_out}")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "commit", lambda *_: exit())
        retrain(config, tmp_path / "job")
    problems.write_text("id,x\n1,1\n2,2\n3,3\n")

    assert retrain(config, tmp_path / "job", skip_unchanged=True)["tick"] == 2

    first, second = Job.of(tmp_path / "job").read().history
    assert (first.tick, first.event) == (1, "promoted")
    assert first.data["env.problems"] != second.data["env.problems"]
    assert History.of(tmp_path / "job" / first.run).data.training.count == 2


def test_holding_out_by_position_is_warned_of(tmp_path, caplog):
    problems = tmp_path / "problems.csv"
    problems.write_text("x,y\n" + "1,2\n" * 12)
    config = dial(tmp_path, f"env.problems={problems}", "evaluation.holdout=0.5", "iterations=1")
    for _ in range(2):
        retrain(config, tmp_path / "{job}")
    assert caplog.text.count("held out by position") == 1


def test_a_tick_is_refused_while_another_runs_or_with_nothing_held_out(tmp_path):
    with Job(tmp_path / "job").ticking(), pytest.raises(BusyError):
        retrain(dial(tmp_path), tmp_path / "job")
    with pytest.raises(InputError, match=r"not trained on; set evaluation.holdout"):
        retrain(dial(tmp_path, "env.problems=any.csv"), tmp_path / "job")
    with pytest.raises(InputError, match=r"confidence is 95.0; give less than 1"):
        retrain(dial(tmp_path), tmp_path / "job", confidence=95.0)
    with pytest.raises(InputError, match="holds other files"):
        retrain(dial(tmp_path), tmp_path)


def test_a_reader_never_sees_the_champion_switch(tmp_path, monkeypatch):
    def always_promote(candidate, _champion, *rest):
        return compare(candidate, None, *rest)

    monkeypatch.setattr("rllib_lite.jobs.comparison.compare", always_promote)
    for iterations in (1, 2):
        retrain(dial(tmp_path, f"iterations={iterations}"), tmp_path / "job")
    job = Job.of(tmp_path / "job")

    def switch_back_and_forth():
        for turn in range(60):
            job.roll_back(1 + turn % 2)

    switching = threading.Thread(target=switch_back_and_forth)
    switching.start()
    while switching.is_alive():
        load_policy(job.root / "champion")
    assert len(job.read().history) == 62


def test_stopping_a_tick_in_good_order_costs_it_no_attempt(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("below_flow.Host.train", interrupt)
        for _ in range(4):
            with pytest.raises(KeyboardInterrupt):
                retrain(dial(tmp_path), tmp_path / "job")
    assert retrain(dial(tmp_path), tmp_path / "job")["tick"] == 1
