"""`make ui`: Cancel, Pause, Delete and a kill, and what the pages say afterwards."""

import logging
import re
import subprocess
import sys
import time

import pytest
from runs import COMMAND, eventually, metrics
from victims import is_alive

from rllib_lite.storage.history import History

pytestmark = pytest.mark.slow
ENDLESS = "iterations=99999"


def is_training(run_dir):
    return (run_dir / "rollouts/000002.arrow").exists


def state_of(served, flow_run):
    return served.api.flow_run(flow_run)["state"]


def assert_no_error(served, flow_run):
    lines = served.api.log_lines(flow_run)
    assert [line["message"] for line in lines if line["level"] >= logging.ERROR] == []
    assert "Finished in state" not in served.api.logs(flow_run)


def assert_page_is_up_to_date(ui, flow_run, run_dir):
    last = History.of(run_dir).metrics()[-1]
    cards = ui.cards(flow_run)
    assert f"Interrupted after iteration {last['iteration']:,} of" in cards["summary"]
    assert f"{last['env_steps']:,} steps" in cards["learning-curve"]
    assert re.search(r"status\s+interrupted", ui.artifact(flow_run, "summary"))
    ui.leave()
    return cards["summary"]


def test_cancel_stops_a_run_and_retry_continues_it(served, ui):
    run_dir = served.folder / "runs/again"
    idle = set(served.family())
    flow_run = ui.submit("cartpole-ppo", "again", "iterations=1500")
    eventually(is_training(run_dir))
    ui.visit(flow_run, "Logs")
    lines = ui.page.get_by_text(re.compile(r"iteration \d+/1500, [\d,]+ steps, return .* left"))
    lines.first.wait_for()
    lines.nth(lines.count()).wait_for()  # One more, without a reload.
    ui.picture("ui-log")

    ui.choose(flow_run, "Cancel")
    assert served.api.ended(flow_run)["type"] == "CANCELLED"
    eventually(lambda: set(served.family()) <= idle, 15)
    assert "Retry continues it" in assert_page_is_up_to_date(ui, flow_run, run_dir)
    assert_no_error(served, flow_run)
    before = metrics(run_dir)

    ui.choose(flow_run, "Retry")
    eventually(lambda: len(metrics(run_dir)) > len(before) + 5)
    assert "| running |" in served.api.artifacts(flow_run)["summary"]
    assert served.api.flow_run(flow_run)["tags"] == []
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert (metrics(run_dir)[: len(before)], len(metrics(run_dir))) == (before, 1500)
    assert set(ui.cards(flow_run)) == {"summary", "progress", "learning-curve"}


def test_the_page_of_a_killed_run_says_how_to_continue(served, ui):
    run_dir = served.folder / "runs/killed"
    flow_run = ui.submit(None, "killed", ENDLESS)
    eventually(is_training(run_dir))
    (process,) = served.flow_processes()
    process.kill()
    assert served.api.ended(flow_run)["type"] == "CRASHED"
    eventually(lambda: "learning-curve" in served.api.artifacts(flow_run), 30, 0.5)
    assert "Its process died. Retry continues it" in assert_page_is_up_to_date(
        ui, flow_run, run_dir
    )


def test_a_killed_command_does_not_stay_running(served, ui):
    run_dir = served.folder / "runs/by-hand"
    command = [*COMMAND, "train", "cartpole-ppo", ENDLESS, "--run-dir", run_dir]
    with subprocess.Popen(command, env=served.env, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_training(run_dir), 90)
            flow_run = eventually(lambda: History.of(run_dir).status.get("flow_run_id"), 90, 1)
            eventually(lambda: served.api.artifacts(flow_run))
            time.sleep(5)
            assert state_of(served, flow_run)["type"] == "RUNNING"
        finally:
            process.kill()
    assert served.api.ended(flow_run, 30)["type"] == "CRASHED"
    eventually(lambda: "learning-curve" in served.api.artifacts(flow_run), 30, 0.5)
    assert "The same command" in assert_page_is_up_to_date(ui, flow_run, run_dir)


def test_a_deleted_run_stops_keeps_its_files_and_lets_the_next_begin(served, ui):
    run_dir = served.folder / "runs/deleted"
    flow_run = ui.submit(None, "deleted", ENDLESS)
    eventually(is_training(run_dir))
    (process,) = served.flow_processes()
    waiting = served.api.start("train", name="next", iterations=1)
    ui.choose(flow_run, "Delete")
    eventually(lambda: not is_alive(process), 15)
    summary = History.of(run_dir).summary()
    assert (summary["status"], summary["iteration"] > 1) == ("interrupted", True)
    assert served.api.ended(waiting)["type"] == "COMPLETED"
    assert "Traceback" not in served.said


def test_a_paused_run_goes_on_after_its_time_or_on_resume(served, ui):
    run_dir = served.folder / "runs/paused"
    flow_run = ui.submit(None, "paused", ENDLESS)
    eventually(is_training(run_dir))

    ui.choose(flow_run, "Pause", seconds=30)
    served.wait_until_idle(15)
    assert state_of(served, flow_run)["type"] == "PAUSED"
    assert "It was paused" in assert_page_is_up_to_date(ui, flow_run, run_dir)
    done = len(metrics(run_dir))
    eventually(lambda: len(metrics(run_dir)) > done, 70, 0.5)

    ui.choose(flow_run, "Pause")
    served.wait_until_idle(15)
    done = len(metrics(run_dir))
    ui.choose(flow_run, "Resume")
    eventually(lambda: len(metrics(run_dir)) > done, 40, 0.5)

    ui.choose(flow_run, "Cancel")
    assert served.api.ended(flow_run)["type"] == "CANCELLED"
    served.wait_until_idle()
    assert_no_error(served, flow_run)


def members_training(served, name):
    return len(list(served.folder.glob(f"runs/{name}/*/rollouts/000002.arrow")))


def test_a_paused_sweep_trains_every_member_to_its_end(served, ui):
    sweep = served.api.start("sweep", name="pausing", overrides=["iterations=700"], seeds=[0, 1])
    eventually(lambda: members_training(served, "pausing") == 1, 90)
    ui.choose(sweep, "Pause", seconds=15)
    assert served.api.ended(sweep, 300)["type"] == "COMPLETED"
    assert [len(metrics(path)) for path in served.folder.glob("runs/pausing/seed-*")] == [700, 700]
    states = sorted(member["state_type"] for member in served.api.subflows(sweep))
    assert states == ["CANCELLED", "COMPLETED", "COMPLETED"]


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_cancelled_sweep_cancels_its_members_and_says_how_far_it_came(served, ui, parallel):
    name = f"cancelled-{parallel}"
    sweep = served.api.start("sweep", name=name, overrides=[ENDLESS], parallel=parallel)
    eventually(lambda: members_training(served, name) == parallel, 120)
    ui.choose(sweep, "Cancel")
    assert served.api.ended(sweep)["type"] == "CANCELLED"
    served.wait_until_idle()
    members = served.api.subflows(sweep)
    assert [member["state_type"] for member in members] == ["CANCELLED"] * parallel
    for flow_run in (sweep, *(member["id"] for member in members)):
        assert_no_error(served, flow_run)
    assert "Interrupted with 0 of 3 members done" in ui.cards(sweep)["summary"]
    text = ui.artifact(sweep, "summary")
    assert (text.count("interrupted"), text.count("waiting")) == (parallel, 3 - parallel)


@pytest.mark.parametrize("delay", [0, 1, 2.5, 4, 7])
def test_cancel_while_ray_starts_on_a_busy_machine(served, delay):
    """The delays fall on importing Ray, on starting its processes, and on starting the workers."""
    idle = set(served.family())
    flow_run = served.api.start("train", overrides=[ENDLESS, "rollout.workers=2"])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            eventually(lambda: "Starting the workers on Ray" in served.api.logs(flow_run), 90, 0.2)
            time.sleep(delay)
            started = set(served.family()) - idle
            served.api.post(f"/flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})
            state = served.api.ended(flow_run, 20)
        finally:
            load.kill()
    assert state["type"] == "CANCELLED"
    eventually(lambda: not any(map(is_alive, started)), 15)
    assert_no_error(served, flow_run)
    assert "Traceback" not in served.said
    # Had it been slow enough for the runner to kill it, the summary would say that it died.
    assert "| interrupted |" in served.api.artifacts(flow_run)["summary"]
    assert "Interrupted after iteration" in served.api.logs(flow_run)
