"""The commands as a user runs them, each in a process of its own."""

import json
import os
import pty
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from runs import COMMAND, GROUPS, IN_PROCESS, SMALL, cli

from rllib_lite import load_config


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run as a newcomer makes it: on an embedded Prefect server, from a folder of their own."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "flows").mkdir()
    for name in ("flows/__init__.py", "tasks.py"):
        (folder / name).write_text("raise ImportError('this is the user\\'s own module')")
    (folder / "mine.py").write_text("from toy_envs import CartPoleEnv as Mine\n")
    arguments = ("train", "cartpole-grpo", *SMALL, *GROUPS, "env.id=mine:Mine", "--json")
    return folder, arguments, cli(*arguments, cwd=folder)


def test_train_prints_one_json_object_and_only_its_own_progress(trained):
    _, _, done = trained
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "finished"
    first, *progress = done.stderr.splitlines()
    assert first.startswith("Training cartpole-grpo in runs/cartpole-grpo-")
    assert all(line.startswith("iteration ") for line in progress), done.stderr
    assert all(word in progress[-1] for word in ("6/6", "return", "steps/s", "kept", "left"))


def test_show_and_the_same_command_repeat_the_summary(trained):
    folder, arguments, done = trained
    summary = json.loads(done.stdout)
    assert json.loads(cli("show", summary["run_dir"], "--json").stdout) == summary
    again = cli(*arguments, cwd=folder)
    assert json.loads(again.stdout) == summary
    assert "nothing left to do" in again.stderr
    text = cli("show", summary["run_dir"], cwd=folder).stdout
    assert all(part in text for part in ("6 of 6", "curve.png", "rllib-lite evaluate runs/"))


@pytest.mark.slow
def test_evaluate_writes_a_row_for_each_episode(trained, prefect):
    folder, _, done = trained
    run_dir = json.loads(done.stdout)["run_dir"]
    request = ("evaluate", run_dir, "--episodes", 27, "--workers", 0, "--json")
    result = json.loads(cli(*request, cwd=folder, env=prefect).stdout)
    table = pq.read_table(result["results"]).to_pydict()
    assert (result["episodes"], table["problem_id"]) == (27, list(range(27)))
    assert table["return"] == table["length"]
    assert result["mean_return"] == pytest.approx(sum(table["return"]) / 27)


@pytest.mark.slow
def test_what_an_environment_prints_stays_out_of_the_json(tmp_path, prefect):
    arguments = (*SMALL, *IN_PROCESS, "env.id=toy_envs:Chatty", "--run-dir", tmp_path, "--json")
    done = cli("train", "cartpole-ppo", *arguments, env=prefect)
    assert json.loads(done.stdout)["eval_return"] == 3
    assert "hello from C" in done.stderr


@pytest.mark.slow
def test_a_failed_run_exits_1_with_the_users_traceback_alone(tmp_path, prefect):
    broken = ("env.id=toy_envs:Broken", "env.kwargs.how=raises", "faults.retries=0")
    done = cli(
        "train", "cartpole-ppo", *IN_PROCESS, *broken, "--run-dir", tmp_path, "--json", env=prefect
    )
    assert (done.returncode, json.loads(done.stdout)["status"]) == (1, "failed")
    assert done.stderr.count('File "') == 1
    assert "ZeroDivisionError: the market is closed" in done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar(tmp_path, prefect):
    screen, device = pty.openpty()
    command = [*COMMAND, "train", "cartpole-ppo", *SMALL, *IN_PROCESS, "--run-dir", tmp_path]
    variables = os.environ | prefect | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(command, stdout=device, stderr=device, env=variables) as process:
        os.close(device)
        with open(screen, "rb", buffering=0) as reader, pytest.raises(OSError):  # noqa: PTH123
            while True:
                shown += reader.read(4096)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "6/6  return", "finished"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--help", "Try: rllib-lite train"),
        ("train --help", "KEY=VALUE"),
        ("recipes", "cartpole-wide"),
        ("recipes cartpole-ppo", "id: CartPole-v1"),
        ("train cartpole-ppo --dry-run", "40 updates"),
        ("train cartpole-grpo --dry-run", "128 episodes: 16 groups of 8"),
        ("train cartpole-ppo sed=1", "error: sed is not a setting. Did you mean seed?"),
        ("train cartpole-ppo env.id=CartPol-v1", "error: env.id is CartPol-v1"),
        ("train cartpole-ppo --from nowhere", "error: nowhere is not a run directory"),
        ("train cartpole-ppo --run-dir /dev/null/run", "error: cannot use /dev/null/run"),
        ("show nowhere", "error: nowhere is not a run directory: it does not exist"),
        ("evaluate nowhere", "error: nowhere is not a run directory"),
        ("recipes cartpole", "error: cartpole is not a recipe. Did you mean cartpole-"),
    ],
)
def test_help_and_bad_input_answer_without_the_heavy_imports(tmp_path, arguments, message):
    done = cli(*arguments.split(), cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == (2 if message.startswith("error") else 0)
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "ray", "prefect", "scipy"}
    assert not list(tmp_path.iterdir())


def test_a_dry_run_prints_a_config_file(tmp_path):
    (tmp_path / "copy.yaml").write_text(cli("train", "acrobot-ppo", "seed=4", "--dry-run").stdout)
    assert load_config(tmp_path / "copy.yaml") == load_config("acrobot-ppo", "seed=4")


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    done = cli("train", "cartpole-ppo", "--run-dir", tmp_path)
    assert (done.returncode, "give a new or empty folder" in done.stderr) == (2, True)
    assert [Path.read_text(path) for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
@pytest.mark.slow
def test_a_prefect_server_that_does_not_answer_is_named(tmp_path, flags):
    url = "http://127.0.0.1:9/api"
    done = cli("train", "cartpole-ppo", "--run-dir", tmp_path, *flags, env={"PREFECT_API_URL": url})
    assert (done.returncode, f"error: the Prefect server at {url}" in done.stderr) == (2, True)
