"""The worker process gives the weights of any other placement, and is replaced when it is lost."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time

import below_flow
import psutil
import pytest
from runs import AUTO, eventually, metrics, off_policy, small
from victims import is_alive

from rllib_lite import load_config
from rllib_lite.flows import train
from rllib_lite.pipeline.run import Run
from rllib_lite.workers.hosts.child_process import ChildProcess


def worker_processes():
    children = psutil.Process().children()
    return [child for child in children if "child_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_a_simulator_that_crashes_or_freezes_its_process_costs_no_iteration(
    tmp_path, prefect, monkeypatch, caplog
):
    monkeypatch.setenv("TRAP", str(tmp_path / "trap"))
    # With a replay buffer, which the new worker rebuilds from batches that were not yet written.
    config = off_policy("dqn", "env.id=toy_envs:Trapped", "evaluation.every=null")
    undisturbed = below_flow.train(config, tmp_path / "undisturbed")
    commit = Run.commit
    traps = {2: "crash", 5: "freeze"}

    def commit_and_set_trap(run, outcome, evaluation):
        commit(run, outcome, evaluation)
        if run.iteration in traps:
            run.workers.collectors.wait_for_early()
            (tmp_path / "trap").write_text(traps.pop(run.iteration))

    monkeypatch.setattr(Run, "commit", commit_and_set_trap)
    config = load_config(config, *AUTO, "faults={collect_seconds: 2, backoff_seconds: 0}")
    summary = train(config, tmp_path / "run")
    assert "the worker process was lost: it ended with signal 11" in caplog.text
    assert "the collector gave no answer before the deadline of 2 s" in caplog.text
    assert summary["weights_digest"] == undisturbed["weights_digest"]
    assert summary["eval_return"] == undisturbed["eval_return"]
    assert [line["iteration"] for line in metrics(tmp_path / "run")] == list(range(1, 8))
    assert worker_processes() == []


@pytest.mark.slow
def test_a_learner_that_shares_a_lost_collectors_process_is_rebuilt_with_it(
    tmp_path, prefect, monkeypatch, caplog
):
    config = small("env.id=toy_envs:Waiting", "env.kwargs.seconds=0.002", "evaluation.every=null")
    undisturbed = below_flow.train(config, tmp_path / "undisturbed")
    commit = Run.commit
    actors = []

    def commit_and_kill(run, outcome, evaluation):
        commit(run, outcome, evaluation)
        if run.iteration == 2 and not actors:
            family = psutil.Process().children(recursive=True)
            names = [child.name() for child in family]
            actors.extend(name for name in names if name.startswith(("ray::coll", "ray::learn")))
            learners_process = run.workers.learners.first(lambda learner: os.getpid())
            os.kill(learners_process, signal.SIGKILL)

    monkeypatch.setattr(Run, "commit", commit_and_kill)
    monkeypatch.setattr("rllib_lite.workers.placement._best_count", lambda *_: 2)
    summary = train(load_config(config, *AUTO, "learner.device=cpu"), tmp_path / "run")
    assert (len(actors), "was lost" in caplog.text) == (2, True)
    assert summary["weights_digest"] == undisturbed["weights_digest"]


FREEZING = """
import functools, pickle, sys
from rllib_lite.workers.hosts.child_process import ChildProcess
freeze = "import ctypes, os, subprocess; "
freeze += "print(os.getpid(), subprocess.Popen(['sleep', '600']).pid); "
freeze += "ctypes.PyDLL(None).sleep(600)"
ChildProcess().start(pickle.dumps(functools.partial(exec, freeze)), 600)()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends after its present call")
def test_a_frozen_worker_process_and_its_children_end_when_the_flow_is_killed():
    with subprocess.Popen([sys.executable, "-c", FREEZING], stdout=subprocess.PIPE) as flow:
        family = [psutil.Process(int(pid)) for pid in flow.stdout.readline().split()]
        flow.kill()
    assert len(family) == 2
    eventually(lambda: not any(is_alive(process) for process in family), 10)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "grpo", "sac", "dqn"])
def test_the_weights_do_not_depend_on_where_or_on_how_many_collectors_run(
    tmp_path, ray_cluster, name, caplog
):
    recipes = {"ppo": "pendulum-ppo", "grpo": "cartpole-grpo"}
    config = small(recipe=recipes[name]) if name in recipes else off_policy(name)
    config = load_config(config, "rollout.envs=4", "learner.workers=auto", "learner.device=cpu")
    results = set()
    for workers in ("auto", 0, 1, 3):
        summary = below_flow.train(
            load_config(config, f"rollout.workers={workers}"), tmp_path / str(workers)
        )
        results.add((summary["weights_digest"], summary["eval_return"]))

    # The number may even change in the middle of a run, with episodes open.
    below_flow.train_to(2, load_config(config, "rollout.workers=3"), tmp_path / "changing")
    below_flow.train_to(4, load_config(config, "rollout.workers=2"), tmp_path / "changing")
    summary = below_flow.train(load_config(config, "rollout.workers=0"), tmp_path / "changing")
    results.add((summary["weights_digest"], summary["eval_return"]))
    assert len(results) == 1
    assert "another way" not in caplog.text


@pytest.mark.slow
def test_another_number_of_collectors_is_a_warning_where_it_alters_the_rounding(
    tmp_path, ray_cluster, caplog
):
    config = small("model.memory=lstm")
    below_flow.train_to(2, config, tmp_path)
    below_flow.train(load_config(config, "rollout.workers=2"), tmp_path)
    assert "collectors was 1, now 2" in caplog.text


@pytest.mark.slow
def test_a_default_socket_timeout_of_the_users_does_not_end_the_worker_process():
    socket.setdefaulttimeout(5)
    try:
        child = ChildProcess()
    finally:
        socket.setdefaulttimeout(None)
    with child:
        assert child.start(pickle.dumps(len), 120)() == 0
        time.sleep(0.2)  # The child now waits for the next call.
        assert child.start(pickle.dumps(len), 120)() == 0
