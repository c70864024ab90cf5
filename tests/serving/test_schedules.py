"""`make schedules`: `serve` with a real server, a short interval and a kill -9."""

import json
import os
import re
import signal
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
        return eventually(lambda: len(found := job.read().history) >= count and found, 180)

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
        assert all(one["end_time"] < other["start_time"] for one, other in pairwise(ran))
        assert "Skipped" in {run["state_name"] for run in ticks}
        only = {"event": {"prefix": ["rllib-lite.retrain.promoted"]}}
        assert served.api.post("/events/filter", filter=only)["total"] == 1
        eventually((job.candidate(4) / "rollouts").exists, 120)
        served.press_ctrl_c()
        print(served.said, cli("show", job.root).stdout)
