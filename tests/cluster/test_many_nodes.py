"""Runs that attach to a real Ray of two nodes."""

import json
import shutil
import subprocess
import sys

import pytest
from ray_nodes import RayNodes, free_port, kill_tree
from runs import SMALL, cli
from victims import Victim

from rllib_lite.cluster.embedded import usable_cores

TWO = ("cartpole-ppo", *SMALL, "rollout.workers=2", "learner.workers=2", "learner.device=cpu")
PLACES = """
import json, sys
from rllib_lite.cluster import *
from rllib_lite.cluster.attached import AttachedRay
from toy_workers import Plain
AttachedRay(sys.argv[1]).connect()
with RayWorkerGroup(RayResourcePool([2, 1]), RayClassWithInitArgs(Plain)) as group:
    names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "RAY_LOCAL_WORLD_SIZE"
    print(json.dumps([group.execute_all_sync("getenv", name) for name in names]))
"""


@pytest.fixture
def nodes():
    with RayNodes() as nodes:
        yield nodes


@pytest.mark.slow
def test_local_ranks_go_by_node_and_a_run_leaves_the_cluster_up(nodes, tmp_path, prefect):
    head = nodes.head(cpus=2)
    nodes.worker(cpus=1)
    done = cli(
        "train",
        *TWO,
        f"cluster.address={nodes.address}",
        "--run-dir",
        tmp_path,
        env=prefect | nodes.client_env,
    )
    assert done.returncode == 0, done.stderr
    assert head.poll() is None
    # This takes all three CPUs, so the run has given its own back.
    places = subprocess.check_output([sys.executable, "-c", PLACES, nodes.address], env=nodes.env)
    assert json.loads(places) == [list("012"), list("010"), list("221"), list("221")]


@pytest.mark.slow
def test_an_address_where_nothing_listens_is_bad_input(tmp_path, prefect):
    address = f"127.0.0.1:{free_port()}"
    done = cli("train", *TWO, f"cluster.address={address}", "--run-dir", tmp_path, env=prefect)
    assert (done.returncode, f"error: cannot attach to Ray at {address}" in done.stderr) == (
        2,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("client", [False, True], ids=["address", "ray-client"])
def test_a_run_finishes_though_its_node_is_removed(nodes, tmp_path, prefect, client):
    arguments = (*TWO, "iterations=500", "evaluation.every=null")
    with Victim(tmp_path / "embedded", arguments, prefect) as undisturbed:
        digest = undisturbed.finish()["weights_digest"]
    nodes.head(cpus=0)
    workers = [nodes.worker(cpus=2), nodes.worker(cpus=2)]
    address = f"ray://127.0.0.1:{nodes.client_port}" if client else nodes.address
    env = prefect | nodes.client_env
    with Victim(tmp_path / "attached", (*arguments, f"cluster.address={address}"), env) as victim:
        victim.reach(150)
        kill_tree(next(node for node in workers if nodes.runs(node, "ray::learner")))
        process = victim.process
        assert victim.finish()["weights_digest"] == digest
        assert victim.process is process
        assert "is tried again" in victim.said


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("unshare"), reason="hides a folder in a mount namespace")
@pytest.mark.parametrize(
    ("hidden", "message"),
    [("runs", "cannot write to"), ("site-packages", "cannot import the environment")],
)
def test_the_node_that_lacks_something_is_named(nodes, tmp_path, prefect, hidden, message):
    for name in ("runs", "code", "site-packages"):
        (tmp_path / name).mkdir()
    (tmp_path / "site-packages/needed.py").touch()
    (tmp_path / "code/mine.py").write_text(
        f"import sys, toy_envs\nsys.path.append('{tmp_path}/site-packages')\nimport needed\n"
        "class Mine(toy_envs.Counter): pass\n"
    )
    nodes.head(cpus=2)
    nodes.worker(cpus=2, hiding=tmp_path / hidden)
    arguments = (
        "env.id=mine:Mine",
        f"cluster.address={nodes.address}",
        "--run-dir",
        tmp_path / "runs/a",
    )
    done = cli("train", *TWO, *arguments, cwd=tmp_path / "code", env=prefect | nodes.client_env)
    assert done.returncode == 2
    assert "error: node " in done.stderr
    assert done.stderr.count(message) == 1
    assert not list(tmp_path.glob("runs/a/rollouts/*"))


@pytest.mark.slow
def test_an_edit_reaches_a_node_that_has_none_of_the_users_code(nodes, tmp_path, prefect):
    package = tmp_path / "code/mine"
    package.mkdir(parents=True)
    (package / "envs.py").write_text(
        "import pathlib, toy_envs, rates\n"
        "n = int(pathlib.Path(__file__).with_name('n').read_text())\n"
        "def make(): return toy_envs.Counter(reward=rates.RATE * n)\n"
    )
    (package / "n").write_text("5")
    nodes.head(cpus=0)
    nodes.worker(cpus=1, hiding=tmp_path / "code")
    for rate in (1, 2):
        (tmp_path / "code/rates.py").write_text(f"RATE = {rate}{' ' * rate}")
        options = "env.id=mine.envs:make", f"cluster.address={nodes.address}", "--json", "--run-dir"
        done = cli(
            "train",
            "cartpole-ppo",
            *SMALL,
            *options,
            tmp_path / str(rate),
            cwd=package.parent,
            env=prefect | nodes.client_env,
        )
        assert json.loads(done.stdout).get("eval_return") == 15 * rate, done.stderr


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_go_by_the_containers_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
