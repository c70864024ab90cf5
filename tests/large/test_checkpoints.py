"""Large checkpoints: streamed, written only now and then, and made up from stored batches."""

import shutil
import tracemalloc
from pathlib import Path

import pytest
import safetensors.torch
import torch
from below_flow import train, train_to
from runs import IN_PROCESS, small

from rllib_lite import load_config
from rllib_lite.errors import DamagedFileError
from rllib_lite.jobs.unpinning import unpin
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.storage import storage_at
from rllib_lite.storage.checkpoints import (
    State,
    StateWriter,
    pacing,
    read_weights,
    reading,
    writing,
)
from rllib_lite.storage.history import History
from rllib_lite.storage.named_weights import weights_at
from rllib_lite.storage.state_files import copy_weights
from rllib_lite.workers import learner

SELDOM = ("storage.checkpoint_share=1e-9", "iterations=8", "storage.keep_checkpoints=1")
SAMPLE = Path(__file__).parents[1] / "samples/shards-v3"


@pytest.fixture
def all_is_large(monkeypatch):
    for module in (learner, reading, writing):
        monkeypatch.setattr(module, "LARGE_BYTES", 0)


def with_learner(run):
    return sorted(int(path.parent.name) for path in run.glob("checkpoints/*/learner.safetensors"))


@pytest.mark.parametrize("recipe", ["pendulum-ppo", "cartpole-grpo"])
def test_a_run_goes_on_from_stored_batches(tmp_path, all_is_large, recipe):
    config = small(*SELDOM, "storage.keep_rollouts=1", recipe=recipe)
    expected = train(load_config(config, "storage.checkpoint_share=1"), tmp_path / "always")
    train_to(5, config, run := tmp_path / "run")
    assert with_learner(run) == [1]
    assert sorted(path.stem for path in run.glob("rollouts/*")) == [f"{n:06}" for n in (2, 3, 4, 5)]
    train_to(6, config, run)
    assert History.of(run).furthest == 6
    assert with_learner(run) == [6]
    assert train(config, run)["weights_digest"] == expected["weights_digest"]
    assert with_learner(run) == [8]


@pytest.mark.parametrize(
    "lost", ["rollouts/000003.arrow", "checkpoints/000001/learner.safetensors"]
)
def test_a_run_that_cannot_rebuild_goes_back(tmp_path, all_is_large, caplog, lost):
    expected = train(small(*SELDOM), tmp_path / "whole")
    train_to(5, small(*SELDOM), run := tmp_path / "run")
    (run / lost).unlink()
    assert train(small(*SELDOM), run)["weights_digest"] == expected["weights_digest"]
    assert "Falling back" in caplog.text


def test_new_settings_do_not_reach_the_updates_that_are_made_up(tmp_path, all_is_large):
    def steered(folder, share):
        config = small(*SELDOM, f"storage.checkpoint_share={share}")
        train_to(4, config, folder)
        return train(load_config(config, "algorithm.entropy_coef=0.5"), folder)["weights_digest"]

    assert steered(tmp_path / "seldom", 1e-9) == steered(tmp_path / "always", 1)


@pytest.mark.parametrize("recipe", ["pendulum-dyna", "pendulum-sac"])
def test_a_state_that_batches_cannot_make_up_is_always_written(tmp_path, all_is_large, recipe):
    config = small(*SELDOM, recipe=recipe) if "dyna" in recipe else None
    config = config or load_config(recipe, *IN_PROCESS, *SELDOM, "rollout.steps=4")
    train_to(2, config, tmp_path)
    assert with_learner(tmp_path) == [2]


def test_a_stale_file_does_not_displace_the_state_that_is_rebuilt_from(tmp_path, all_is_large):
    def go_on_to(iteration):
        while run.iteration < iteration:
            advance(run, directly)

    with open_run(small(*SELDOM), tmp_path) as run:
        go_on_to(2)
        (tmp_path / "checkpoints/000002/learner.safetensors").write_text("from before a fall-back")
        go_on_to(4)
    assert 1 in with_learner(tmp_path)


def test_unpinning_keeps_the_state_that_the_run_rebuilds_from(tmp_path, all_is_large):
    train(small(*SELDOM, "iterations=2"), tmp_path)
    train_to(5, small(*SELDOM), tmp_path)
    assert unpin(tmp_path, 2)["deleted"]
    assert with_learner(tmp_path) == [History.of(tmp_path).checkpoint().rebuild.iteration]


def test_writing_takes_its_share_of_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(pacing.time, "monotonic", lambda: now[0])
    pace = pacing.Pacing(0.1)
    writing_seconds = 0
    while now[0] < 10_000:
        now[0] += 7  # An iteration.
        if pace.is_due:
            with pace.working():
                now[0] += 5
            writing_seconds += 5
    assert 0.09 < writing_seconds / now[0] <= 0.1


def test_a_large_file_is_safetensors_and_is_never_whole_in_memory(tmp_path, all_is_large):
    tensors = {f"policy.{number}": torch.randn(250_000) for number in range(10)}
    tensors |= {"policy.half": torch.ones(3, 5).bfloat16().T, "policy.count": torch.tensor(7)}
    tensors |= {"policy.flag": torch.tensor([True]), "policy.none": torch.ones(0, 2)}
    tracemalloc.start()
    file = StateWriter(storage_at(tmp_path), State(tensors, {}), 0).write_weights("a.safetensors")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.size / 5
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / file.path), tensors)
    torch.testing.assert_close(dict(read_weights(storage_at(tmp_path), file).tensors), tensors)


def test_the_sample_of_shards_opens_and_is_copied_whole(tmp_path):
    storage, weights = weights_at(SAMPLE)
    copy = copy_weights(storage, weights, storage_at(tmp_path), "start.safetensors")
    assert [shard.path for shard in copy.shards] == [
        f"start.shard-{n}.safetensors" for n in range(3)
    ]
    stored = read_weights(storage_at(tmp_path), copy).weights
    assert stored["rows"].tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert stored["whole"].tolist() == [8]


def test_a_missing_shard_is_named(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "checkpoint")
    (folder / "state.shard-1.safetensors").unlink()
    storage, weights = weights_at(folder)
    with pytest.raises(DamagedFileError, match=r"state.shard-1.safetensors is missing"):
        read_weights(storage, weights).weights["rows"]
