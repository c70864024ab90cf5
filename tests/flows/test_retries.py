"""What the tasks add to the stages: retries, and cache hits that Prefect shows."""

import pytest
from runs import small, task_states

from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.errors import RunError
from rllib_lite.flows import train
from rllib_lite.storage.history import History
from rllib_lite.storage.local import LocalStorage

pytestmark = pytest.mark.usefixtures("prefect")


def test_after_a_failed_update_the_earlier_stages_are_cached(tmp_path, train_until, digest):
    train_until(small(), tmp_path / "run", 4)
    assert History.of(tmp_path / "run").summary()["status"] == "failed"
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    state = train(small(), moved, return_state=True)
    states = task_states(state)
    shown = [states[f"{stage} 4"] for stage in ("collect", "persist", "filter", "train")]
    assert shown == ["Cached", "Cached", "Cached", "Completed"]
    assert state.result()["weights_digest"] == digest


def test_an_update_that_fails_half_way_is_not_applied_twice(tmp_path, monkeypatch, digest):
    update = Trainer.update
    failures = {1, 4}

    def failing_afterwards(self, batch, iteration, stored):
        result = update(self, batch, iteration, stored)
        if iteration in failures:
            failures.remove(iteration)
            raise MemoryError
        return result

    monkeypatch.setattr(Trainer, "update", failing_afterwards)
    assert train(small(), tmp_path)["weights_digest"] == digest
    assert not failures


def test_a_stage_that_could_not_be_flushed_is_run_again(tmp_path, monkeypatch, digest):
    monkeypatch.setattr("rllib_lite.pipeline.run.QUICK_SECONDS", 0)
    flush = LocalStorage.make_durable
    flushed = []

    def failing_once(self, files):
        names = [file.path for file in files if file.path.startswith("rollouts")]
        flushed.extend(names)
        if names == ["rollouts/000004.arrow"] and flushed.count(*names) == 1:
            raise RunError("cannot write")
        flush(self, files)

    monkeypatch.setattr(LocalStorage, "make_durable", failing_once)
    assert train(small(), tmp_path)["weights_digest"] == digest
    assert flushed.count("rollouts/000004.arrow") == 3  # Twice by its stage, and at the commit.
