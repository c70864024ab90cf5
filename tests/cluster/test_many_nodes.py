"""Runs that attach to a real Ray of two nodes."""

import json
import shutil
import subprocess
import sys

import pytest
from ray_nodes import RayNodes, free_port, kill_tree
from runs import SMALL, cli
from victims import Victim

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
    head, _ = nodes.head(cpus=2), nodes.worker(cpus=1)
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
    arguments = (*TWO, "iterations=300", "evaluation.every=null")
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
    ("hidden", "message"), [("runs", "cannot write to"), ("code", "cannot import the environment")]
)
def test_the_node_that_lacks_something_is_named(nodes, tmp_path, prefect, hidden, message):
    for name in ("runs", "code"):
        (tmp_path / name).mkdir()
    (tmp_path / "code/mine.py").write_text("import toy_envs\nclass Mine(toy_envs.Counter): pass\n")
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
