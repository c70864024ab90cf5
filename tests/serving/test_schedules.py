"""`make schedules`: `serve` with a real server, short intervals, restarts and kill -9."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from runs import cli, eventually
from served import Served

from rllib_lite import load_policy
from rllib_lite.jobs.champions import Job

pytestmark = pytest.mark.slow
CONFIG = """
iterations: 60
env: {id: "toy_envs:Dial"}
rollout: {envs: 4, steps: 50}
algorithm: {learning_rate: 0.02, entropy_coef: 0.3}
evaluation: {every: null, final_episodes: 20}
"""


def test_three_ticks_promote_reject_and_recover(tmp_path):
    (tmp_path / "dial.yaml").write_text(CONFIG)
    (tmp_path / "schedules.yaml").write_text(
        "schedules:\n  - {name: often, config: dial.yaml, interval: 10s}"
    )
    job = Job(tmp_path / "runs/often")

    def history(count):
        eventually(lambda: len(job.read().history) >= count, 180)
        return job.read().history

    with Served(tmp_path, "schedules.yaml") as served:
        assert history(1)[0].event == "promoted"
        (tmp_path / "flipped").touch()
        worse = history(2)[1]
        assert (worse.event, worse.champion) == ("rejected", 1)
        assert worse.verdict.candidate_return < worse.verdict.champion_return
        assert load_policy(job.root / "champion").act(0) == 1

        eventually((job.candidate(3) / "rollouts/000005.arrow").exists, 120, pause=0.005)
        os.kill(int(re.search(r"\d+", (job.root / ".lock").read_text())[0]), signal.SIGKILL)
        dead = job.read().pending.flow_run_id
        assert (history(3)[2].tick, history(3)[2].event) == (3, "rejected")
        journal = [json.loads(line) for line in (job.candidate(3) / "journal.jsonl").open()]
        assert [e["iteration"] for e in journal if e["kind"] == "iteration"] == list(range(61))
        assert sum(e.get("status") == "running" for e in journal) == 2
        assert served.api.ended(dead)["type"] == "CRASHED"

        ticks = served.api.post("/flow_runs/filter", sort="START_TIME_ASC")
        ran = [run for run in ticks if run["name"] == "retrain-often" and run["end_time"]]
        assert all(earlier["end_time"] < later["start_time"] for earlier, later in pairwise(ran))
        assert "Skipped" in {run["state_name"] for run in ticks}
        only = {"event": {"prefix": ["rllib-lite.retrain.promoted"]}}
        assert served.api.post("/events/filter", filter=only)["total"] == 1
        eventually((job.candidate(4) / "rollouts").exists, 120)
        served.press_ctrl_c()
        print(served.said, cli("show", job.root).stdout)


def test_what_was_set_in_the_ui_outlasts_restarts_and_then_fires(tmp_path):
    (tmp_path / "dial.yaml").write_text(CONFIG)

    def write(*names):
        entries = [f"  - {{name: {name}, config: dial.yaml, cron: '0 2 1 1 *'}}" for name in names]
        (tmp_path / "schedules.yaml").write_text("\n".join(["schedules:", *entries]))

    def schedules(served):
        deployments = [served.api.deployment(name) for name in ("train", "retrain")]
        return {
            schedule["slug"] or schedule["parameters"]["name"]: (schedule["id"], schedule["active"])
            for deployment in deployments
            for schedule in deployment["schedules"]
        }

    def switch(served, deployment, name, active):
        path = f"/deployments/{served.api.deployment(deployment)['id']}/schedules"
        schedule = schedules(served)[name][0]
        served.api.http.patch(f"{path}/{schedule}", json={"active": active}).raise_for_status()

    write("kept", "dropped")
    with Served(tmp_path, "schedules.yaml") as served:
        for deployment in ("train", "retrain"):
            parameters = {"name": f"ui-{deployment}", "config_path": "dial.yaml"}
            path = f"/deployments/{served.api.deployment(deployment)['id']}/schedules"
            body = [{"schedule": {"interval": 5}, "parameters": parameters}]
            served.api.http.post(path, json=body).raise_for_status()
        switch(served, "retrain", "kept", False)
        served.api.post(f"/deployments/{served.api.deployment('sweep')['id']}/pause_deployment")
        before = schedules(served)
        served.press_ctrl_c()
    with Served(tmp_path, "schedules.yaml") as served:  # It ends by kill -9.
        assert schedules(served) == before
        assert (before["kept"][1], "kept is paused" in served.said) == (False, True)

    write("kept", "added")
    restarted = datetime.now(UTC)
    with Served(tmp_path, "schedules.yaml") as served:
        after = schedules(served)
        assert after.keys() ^ before.keys() == {"added", "dropped"}
        assert all(after[name] == before[name] for name in ("kept", "ui-train", "ui-retrain"))
        assert "The schedule dropped is removed" in served.said
        assert [served.api.deployment(name)["paused"] for name in ("sweep", "train")] == [1, 0]

        def ticks(state):
            only = {"state": {"name": {"any_": [state]}}}
            only["expected_start_time"] = {"after_": restarted.isoformat()}
            runs = served.api.post("/flow_runs/filter", flow_runs=only)
            return [run["parameters"].get("name") for run in runs if run["auto_scheduled"]]

        eventually(lambda: {*ticks("Completed")} == {"ui-train", "ui-retrain"}, 240, pause=1)
        assert {*ticks("Skipped")} == {"ui-train", "ui-retrain"}
        assert not ticks("Failed")
        served.press_ctrl_c()


def test_a_pause_that_the_end_of_an_older_serve_set_is_lifted(tmp_path):
    with Served(tmp_path) as served:
        path = f"/deployments/{served.api.deployment('retrain')['id']}"
        served.api.http.patch(path, json={"version": "0f3a", "paused": True}).raise_for_status()
    with Served(tmp_path) as served:
        assert not served.api.deployment("retrain")["paused"]


def test_200_submits_beside_a_training_run_are_all_queued(tmp_path):
    with Served(tmp_path) as served:
        served.api.start("train", name="long", iterations=99999)
        eventually((tmp_path / "runs/long/rollouts/000002.arrow").exists, 120)
        with ThreadPoolExecutor(4) as browsers:
            queued = {*browsers.map(lambda seed: served.api.start("train", seed=seed), range(200))}
        waiting = {"state": {"type": {"any_": ["SCHEDULED"]}}}
        assert len(queued) == served.api.post("/flow_runs/count", flow_runs=waiting) == 200
