"""What a flow run's page says after a stop or a failure at an awkward moment."""

import os

import pytest
from faults import small_disk
from prefect import get_client, task_engine
from prefect.exceptions import TerminationSignal
from runs import brief

from rllib_lite.flows import retrain, train
from rllib_lite.hosting.supervision import Cancellation
from rllib_lite.jobs.champions import Job
from rllib_lite.storage.history import History
from rllib_lite.tasks import stages

pytestmark = pytest.mark.usefixtures("prefect")


def summary_of(state):
    only = {"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}}
    with get_client(sync_client=True) as client:
        cards = client.request("POST", "/artifacts/filter", json={"artifacts": only}).json()
    (card,) = (card for card in cards if card["key"] == "summary")
    return card["description"].replace("\\", "")


@pytest.mark.parametrize("stop", [Cancellation(), TerminationSignal(15)], ids=["Cancel", "SIGTERM"])
def test_a_stop_while_prefect_creates_a_task_run_stays_a_stop(monkeypatch, stop):
    def stopped(**_):
        raise stop

    monkeypatch.setattr(task_engine, "_create_task_run_locally", stopped)
    with pytest.raises(type(stop)):
        stages.report(None)


def test_a_cancel_just_after_a_promotion_names_the_new_champion(tmp_path, monkeypatch):
    def cancelled(*_):
        raise Cancellation

    monkeypatch.setattr(Job, "describe", cancelled)
    state = retrain(brief("toy_envs:Counter"), tmp_path, return_state=True)
    assert state.is_cancelled()
    assert "no candidate left to judge. The champion is that of tick 1." in summary_of(state)


def test_a_cancel_that_arrives_in_a_finalizer_still_cancels_the_flow_run():
    class Dropped:
        def __del__(self):
            raise Cancellation

    def work():
        Dropped()

    state = train.doing(work)(brief("toy_envs:Counter"), return_state=True)
    assert state.is_cancelled()


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_the_page_of_a_run_on_a_full_disk_does_not_say_that_it_is_training(tmp_path):
    with small_disk(disk := tmp_path / "disk"):
        free = os.statvfs(disk)
        (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize - 2**20))
        state = train(brief("toy_envs:Counter", "iterations=9999"), disk / "run", return_state=True)
        assert History.of(disk / "run").summary()["iteration"] < 9999
    assert state.is_failed()
    assert "Training, at" not in summary_of(state)
    assert "The cause: " in summary_of(state)
