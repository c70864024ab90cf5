"""Sweeps whose members run at the same time."""

import concurrent.futures
import json
import signal
import threading
import time

import pytest
from below_flow import train
from runs import IN_PROCESS, SMALL, eventually, small
from victims import Victim

from rllib_lite import load_config
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.flows import sweep
from rllib_lite.hosting.supervision import Cancellation
from rllib_lite.jobs.side_by_side import Room, side_by_side
from rllib_lite.pipeline.opening import open_run
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import History
from rllib_lite.workers.provisioning import shared_cluster


@pytest.mark.parametrize(
    ("needs", "most"),
    [(Room(1, 1, 0), 3), (Room(1, 2, 0), 2), (Room(1, 1, 1), 1), (Room(1, 9, 0), 1)],
)
def test_no_more_run_at_once_than_there_is_room_for(needs, most, monkeypatch):
    all_running = threading.Barrier(most)
    waited_for = []
    real_wait = concurrent.futures.wait

    def counting_wait(running, *options):
        waited_for.append(len(running))
        return real_wait(running, *options)

    def job():
        all_running.wait(20)
        return "done"

    # Jobs are begun until the next does not fit, and only then waited for.
    monkeypatch.setattr(concurrent.futures, "wait", counting_wait)
    assert side_by_side([(job, needs)] * 6, Room(3, 4, 1), StopFlag()) == ["done"] * 6
    assert max(waited_for) == most


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, Cancellation])
def test_ctrl_c_reaches_every_member(interrupt):
    """The third job has no room to begin, and never does."""
    stop_flag = StopFlag()
    stopped_by = []

    def handler(number, frame):
        raise interrupt

    def press_ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    both_running = threading.Barrier(2, press_ctrl_c)

    def job():
        try:
            both_running.wait(20)
            eventually(stop_flag.check, 20)
        except KeyboardInterrupt as error:
            stopped_by.append(type(error))

    # A handler of the test's own, since a shell's background job begins with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(interrupt):
            side_by_side([(job, Room(1, 1, 0))] * 3, Room(2, 2, 0), stop_flag)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert stopped_by == [interrupt, interrupt]


@pytest.mark.slow
def test_a_member_that_waits_for_a_frozen_worker_ends_as_interrupted(tmp_path, ray_cluster):
    config = small()
    frozen = tmp_path / "frozen"

    def freeze(collector):
        frozen.touch()
        threading.Event().wait()

    def member():
        opened = open_run(config, tmp_path / "run", cluster=cluster, apart=True)
        with opened as run, run.attempt(None):
            run.workers.collectors.all(freeze)

    def cancel():
        eventually(frozen.exists, 90)
        cancelled_at.append(time.monotonic())
        raise Cancellation

    cancelled_at = []
    jobs = [(member, Room(1, 1, 0)), (cancel, Room(1, 0, 0))]
    sharing = shared_cluster(storage_at(tmp_path), [config], {}, 2)
    with sharing as cluster, pytest.raises(Cancellation):
        side_by_side(jobs, Room(2, 2, 0), cluster.stop_flag)
    assert time.monotonic() - cancelled_at[0] < 9
    assert History.of(tmp_path / "run").status["status"] == "interrupted"


@pytest.mark.slow
def test_members_overlap_and_end_as_they_would_alone(tmp_path, prefect, ray_cluster, digest):
    members = sweep(small(), {}, [0, 1], tmp_path / "sweep", parallel=2)["members"]
    alone = [digest, train(small("seed=1"), tmp_path / "alone")["weights_digest"]]
    assert [member["weights_digest"] for member in members] == alone
    runs = [History.of(member["run_dir"]) for member in members]
    assert max(run.settings["time"] for run in runs) < min(run.status["time"] for run in runs)


@pytest.mark.slow
def test_a_sweep_that_is_stopped_and_killed_continues(tmp_path, prefect):
    arguments = ("cartpole-ppo", *SMALL, "iterations=1000")
    with Victim(tmp_path, (), prefect) as victim:
        victim.arguments = [
            "sweep",
            *arguments,
            "--sweep-dir",
            victim.run_dir,
            "--parallel=2",
            "--json",
        ]

        def done():
            return sum(
                path.read_text().count("\n") for path in victim.run_dir.glob("*/metrics.jsonl")
            )

        for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
            goal = done() + 200
            victim.start()
            eventually(lambda goal=goal: done() > goal, 120)
            victim.descendants()
            victim.process.send_signal(stop)
            assert victim.process.wait(10) == status
        victim.start()
        assert victim.process.wait(600) == 0, victim.said
        assert "Traceback" not in victim.said
    for member in json.loads((tmp_path / "out").read_text())["members"]:
        config = load_config(*arguments, *IN_PROCESS, f"seed={member['seed']}")
        assert (
            train(config, tmp_path / str(member["seed"]))["weights_digest"]
            == member["weights_digest"]
        )
