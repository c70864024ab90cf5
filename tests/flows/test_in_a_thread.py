"""Runs whose roles are in the flow's process, called from a thread that is not the main one."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from below_flow import train
from runs import eventually, small

from rllib_lite.errors import ClusterError
from rllib_lite.pipeline.opening import open_run


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def role_threads():
    names = ("the collector", "the learner")
    return {thread for thread in threading.enumerate() if thread.name in names}


def test_a_run_ends_on_the_same_weights_and_leaves_no_thread(tmp_path, digest):
    threads_before = role_threads()
    summary = in_a_thread(lambda: train(small(), tmp_path / "run"))
    assert summary["weights_digest"] == digest
    eventually(lambda: role_threads() <= threads_before)


def test_a_role_that_missed_its_deadline_is_replaced_and_writes_nothing(tmp_path):
    thaw = threading.Event()
    frozen = []

    def freeze_then_write(learner):
        frozen.append((learner, threading.current_thread()))
        thaw.wait(60)
        learner.storage.write("late", b"")

    with open_run(small("faults.train_seconds=1"), tmp_path / "run") as run:
        learners = run.workers.learners
        with pytest.raises(ClusterError, match="the learner gave no answer before the deadline"):
            in_a_thread(lambda: learners.all(freeze_then_write))
        ((abandoned, thread),) = frozen
        assert learners.first(lambda learner: learner) is not abandoned
        thaw.set()
        thread.join(20)
        assert not thread.is_alive()
        assert "late" not in run.storage.names()
