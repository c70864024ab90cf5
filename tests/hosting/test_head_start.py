"""Training begins while the embedded server starts, and the flow run's record is complete."""

import contextlib
import json
import multiprocessing
import sqlite3
import subprocess
import sys
import time

import psutil
import pytest
from runs import AUTO, SMALL, cli, eventually
from victims import is_alive

from rllib_lite.hosting.embedded_server import HEADLESS, EmbeddedServer

pytestmark = pytest.mark.slow


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A Prefect home with no database, whose server takes longest to start."""
    for name in ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    return tmp_path / "prefect"


def rows(home, query):
    with contextlib.closing(sqlite3.connect(home / "prefect.db")) as database:
        return database.execute(query).fetchall()


def test_the_flow_run_has_the_tasks_warnings_and_artifacts_of_the_early_work(home, tmp_path):
    cut_off = "evaluation.max_episode_steps=3"  # Gives a warning in the first evaluation.
    done = cli("train", "cartpole-ppo", *SMALL, cut_off, "--run-dir", tmp_path / "run", "--json")
    assert json.loads(done.stdout)["status"] == "finished"
    ((flow_run, state),) = rows(home, "select id, state_name from flow_run")
    assert state == "Completed"
    assert flow_run in (tmp_path / "run/journal.jsonl").read_text()

    tasks = dict(rows(home, "select name, state_name from task_run order by start_time"))
    stages = ["collect 1", "persist 1", "filter 1", "train 1", "iterations from 2"]
    assert list(tasks)[:8] == ["provision", "initialize", "evaluate 0", *stages]
    assert list(tasks)[-4:] == ["evaluate 6", "judge 6", "release", "report"]
    assert set(tasks.values()) == {"Completed"}

    log = "\n".join(message for (message,) in rows(home, "select message from log"))
    assert "tasks ran while the Prefect server was starting" in log
    assert "one worker process, without Ray" in log
    assert "had not ended after 3 steps" in log
    assert "iteration 1/6" in log
    assert "iteration 6/6" in log
    artifacts = {
        key for (key,) in rows(home, "select key from artifact where flow_run_id not null")
    }
    assert artifacts == {"progress", "summary", "learning-curve"}


def test_an_error_in_the_early_work_fails_the_flow_run(home, tmp_path):
    broken = ("env.id=toy_envs:Scripted", "env.kwargs={at: 5, obs: [0, 0, 0]}")
    done = cli("train", *SMALL, *broken, "--run-dir", tmp_path / "run", "--json")
    assert (done.returncode, json.loads(done.stdout)["status"]) == (2, "failed")
    assert "Traceback" not in done.stderr
    ((state, message),) = rows(
        home, "select type, message from flow_run_state order by timestamp desc limit 1"
    )
    assert state == "FAILED"
    assert "observation_space says" in message
    assert len(rows(home, "select name from task_run where state_name = 'Failed'")) == 1
    assert not any("Traceback" in line for (line,) in rows(home, "select message from log"))


TWICE = f"""
import psutil, sys
from runs import small
from rllib_lite.flows import train

for name in "ab":
    train(small(*{AUTO}), f"{{sys.argv[1]}}/{{name}}")
    print(*[child.pid for child in psutil.Process().children()])
"""


def test_a_second_train_in_one_process_reuses_the_server(home, tmp_path):
    output = subprocess.check_output([sys.executable, "-c", TWICE, tmp_path], text=True)
    first, second = output.splitlines()
    assert first == second
    assert len(first.split()) == 1
    assert rows(home, "select state_name from flow_run") == [("Completed",)] * 2
    assert rows(home, "select count(*) from task_run where name = 'report'") == [(2,)]


def test_a_fork_of_the_users_does_not_keep_the_server_alive(home):
    before = set(psutil.Process().children())
    with EmbeddedServer(HEADLESS) as server:
        (process,) = set(psutil.Process().children()) - before
        server.wait_until_ready()
        helper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        helper.start()
    try:
        eventually(lambda: not is_alive(process), 10)
    finally:
        helper.kill()
        helper.join()
