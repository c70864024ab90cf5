"""The retrain flow, and the events that it emits."""

import pytest
from prefect import get_client
from runs import dial, eventually, small

from rllib_lite.errors import InputError
from rllib_lite.flows import retrain
from rllib_lite.jobs.champions import Job

pytestmark = pytest.mark.usefixtures("prefect")


def events_of(job_dir):
    only = {"resource": {"id": [f"rllib-lite.job.{job_dir.name}"]}, "order": "ASC"}
    with get_client(sync_client=True) as client:
        events = client.request("POST", "/events/filter", json={"filter": only}).json()["events"]
    return [event["event"].removeprefix("rllib-lite.retrain.") for event in events]


@pytest.mark.slow
def test_a_failure_is_announced_and_blocks_no_corrected_config(tmp_path):
    job_dir = tmp_path / "{failing}"
    with pytest.raises(InputError, match="Gymnasium does not know"):
        retrain(small("env.id=Nope-v0"), job_dir)
    assert retrain(dial(tmp_path), job_dir)["tick"] == 2
    with pytest.raises(InputError, match=r"weights of the champion do not fit.*from_champion"):
        retrain(dial(tmp_path, "model.hidden=[4]"), job_dir)
    assert retrain(dial(tmp_path, "model.hidden=[4]"), job_dir, from_champion=False)["tick"] == 4
    expected = ["failed", "promoted", "failed", "rejected"]
    assert [entry.event for entry in Job.of(job_dir).read().history] == expected
    eventually(lambda: len(events_of(job_dir)) == 4)
    assert events_of(job_dir) == expected


@pytest.mark.slow
def test_each_promotion_is_announced(tmp_path):
    job_dir = tmp_path / "better"
    flipped = tmp_path / "flipped"
    flipped.touch()
    retrain(dial(tmp_path, "algorithm.learning_rate=1e-3"), job_dir)
    flipped.unlink()
    retrain(dial(tmp_path, "iterations=12"), job_dir)
    eventually(lambda: len(events_of(job_dir)) == 2)
    assert events_of(job_dir) == ["promoted"] * 2
