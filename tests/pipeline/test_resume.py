"""Going on from a run directory, whatever happened to it."""

import errno
import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from below_flow import train
from runs import cli, metrics, small

from rllib_lite import load_policy
from rllib_lite.data import Batch
from rllib_lite.errors import DiskFullError, InputError, NonFiniteError, RunError
from rllib_lite.pipeline.evaluation import Scorer
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.run import Run
from rllib_lite.storage import state_files
from rllib_lite.storage.checkpoints import weights_digest, writing
from rllib_lite.storage.history import History, read_entries

CONSTANT = ("algorithm.learning_rate_schedule=constant", "algorithm.clip_schedule=constant")


def after_iteration(monkeypatch, iteration, action):
    commit, pending = Run.commit, [action]

    def committing(self, *results):
        commit(self, *results)
        if self.progress.iteration == iteration and pending:
            pending.pop()()

    monkeypatch.setattr(Run, "commit", committing)


def damage(path, how):
    data = path.read_bytes()
    path.unlink()
    if how != "deleted":
        middle = len(data) // 2
        altered = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        path.write_bytes(data[:middle] if how == "truncated" else altered)


def test_other_weights_or_another_seed_never_hit_the_cache(tmp_path):
    keys = []
    for name, change in enumerate(["seed=0", "seed=1", "algorithm.epochs=1"]):
        train(small("iterations=2", change), tmp_path / str(name))
        entries = map(json.loads, (tmp_path / f"{name}/journal.jsonl").read_text().splitlines())
        keys.append({(e["stage"], e["iteration"]): e["key"] for e in entries if "key" in e})
    assert not set(keys[0].values()) & set(keys[1].values())
    assert not set(keys[0].values()) & set(keys[2].values())


def test_raising_iterations_extends_a_finished_run(tmp_path):
    straight = train(small(*CONSTANT), tmp_path / "straight")
    train(small(*CONSTANT, "iterations=3"), tmp_path / "extended")
    extended = train(small(*CONSTANT, "faults.retries=1"), tmp_path / "extended")
    for name in ("status", "iteration", "env_steps", "eval_return", "weights_digest"):
        assert extended[name] == straight[name]
    assert "iterations: 6" in (tmp_path / "extended/config.yaml").read_text()


def test_another_change_is_refused_and_from_starts_a_new_run(tmp_path):
    first = train(small("iterations=2"), source := tmp_path / "first")
    changed = small("iterations=1", "seed=5", "algorithm.learning_rate=1e-12")
    message = r"(?s)seed was 0, now 5; iterations is 1, and it has done 2.*--from"
    with pytest.raises(InputError, match=message):
        train(changed, source)
    assert History.of(source).summary() == first

    train(changed, tmp_path / "second", from_run=source)
    torch.testing.assert_close(
        *(load_policy(tmp_path / n).model.state_dict() for n in ("first", "second"))
    )
    with pytest.raises(InputError, match=r"model\.hidden is \[64, 64\] there and \[8\] here"):
        train(small("model.hidden=[8]"), tmp_path / "third", from_run=source)
    # Nothing was collected there, so the folder takes a corrected command.
    assert train(small(recipe="cartpole-grpo"), tmp_path / "third", source)["status"] == "finished"


def test_a_second_process_is_refused_and_show_tells_live_from_dead(tmp_path):
    with open_run(small(), tmp_path):
        second = cli("train", tmp_path / "config.yaml", "--run-dir", tmp_path)
        assert second.returncode == 2
        assert f"in use by process {os.getpid()}" in second.stderr
        assert json.loads(cli("show", tmp_path, "--json").stdout)["status"] == "running"
    assert History.of(tmp_path).summary()["status"] == "interrupted"


@pytest.mark.parametrize("how", ["truncated", "altered", "deleted"])
@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/000004/state.safetensors",
        "checkpoints/000004/learner.safetensors",
        "checkpoints/000004/episodes-0.arrow",
        "rollouts/000005.arrow",
        "rollouts/000004.arrow",
    ],
)
def test_a_damaged_file_is_found_and_remade(tmp_path, train_until, digest, caplog, name, how):
    train_until(small(), tmp_path, 5)
    sound = (tmp_path / name).read_bytes()
    damage(tmp_path / name, how)
    assert train(small(), tmp_path)["weights_digest"] == digest
    assert (
        f"{name} {'is missing' if how == 'deleted' else 'does not match its digest'}" in caplog.text
    )
    assert (tmp_path / name).read_bytes() == sound
    assert [line["iteration"] for line in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("is_quick", [False, True])
def test_damage_to_a_live_run_is_mended_too(tmp_path, monkeypatch, digest, caplog, is_quick):
    monkeypatch.setattr("rllib_lite.pipeline.run.QUICK_SECONDS", 3600 if is_quick else 0)
    after_iteration(monkeypatch, 3, lambda: shutil.rmtree(tmp_path / "checkpoints"))
    assert train(small(), tmp_path)["weights_digest"] == digest
    # A quick run has its latest checkpoint in memory.
    assert ("Falling back to the start" in caplog.text) == (not is_quick)


def test_a_finished_run_with_a_damaged_last_checkpoint_is_finished_again(tmp_path, digest):
    train(small(), tmp_path)
    damage(tmp_path / "checkpoints/000006/state.safetensors", "altered")
    with pytest.raises(RunError, match="does not match its digest"):
        load_policy(tmp_path)
    assert train(small(), tmp_path)["weights_digest"] == digest
    assert weights_digest(load_policy(tmp_path).state_dict()) == digest


def test_an_old_batch_that_is_gone_is_reported_and_costs_nothing(tmp_path, train_until, caplog):
    train_until(small(), tmp_path, 6)
    (tmp_path / "rollouts/000001.arrow").unlink()
    assert train(small(), tmp_path)["status"] == "finished"
    stages = read_entries(History.of(tmp_path).storage, "stage")
    trained = [one["iteration"] for one in stages if one["stage"] == "train"]
    assert trained == sorted(set(trained))
    assert "000001.arrow is missing. The run does not need that" in caplog.text


def test_torn_lines_are_passed_over(tmp_path, train_until, digest):
    train_until(small(), tmp_path, 4)
    for name in ("journal.jsonl", "metrics.jsonl"):
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(data[: data.rindex(b'"iteration": 3') + 5])
    assert train(small(), tmp_path)["weights_digest"] == digest
    assert [line["iteration"] for line in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_newer_formats_are_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for module in (writing, state_files):
            patch.setattr(module, "CHECKPOINT_VERSION", 9)
        train(small("iterations=1"), tmp_path)
    with pytest.raises(InputError, match="checkpoint format version 9"):
        train(small(), tmp_path)
    journal = tmp_path / "journal.jsonl"
    journal.write_text(
        journal.read_text().replace('"version": 3, "config"', '"version": 9, "config"')
    )
    with pytest.raises(InputError, match="run format version 9"):
        train(small(), tmp_path)


def test_a_full_disk_fails_clearly_and_the_run_goes_on_later(tmp_path, monkeypatch, digest):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DiskFullError, match="Make room"):
        after_iteration(patch, 3, lambda: patch.setattr(os, "fsync", no_room))
        train(small(), tmp_path)
    assert train(small(), tmp_path)["weights_digest"] == digest


def test_retention_remembers_the_best_across_restarts(tmp_path, train_until, monkeypatch):
    # The first weights are never the best.
    score, returns = Scorer.score, iter([99.0, 9.0, 5.0, 1.0, 1.0])
    monkeypatch.setattr(
        Scorer,
        "score",
        lambda *given: score(*given).model_copy(update={"mean_return": next(returns, 0.0)}),
    )
    config = small("storage.keep_checkpoints=2", "storage.keep_rollouts=3")
    train_until(config, tmp_path, 4)
    train(config, tmp_path)
    assert [path.name for path in sorted(tmp_path.glob("checkpoints/*"))] == [
        "000000",
        "000002",
        "000005",
        "000006",
    ]
    assert [path.stem for path in sorted(tmp_path.glob("rollouts/*"))] == [
        "000004",
        "000005",
        "000006",
    ]
    best = safetensors.torch.load_file(tmp_path / "checkpoints/000002/state.safetensors")
    assert torch.equal(
        load_policy(tmp_path, best=True).model.actor[0].bias, best["policy.model.actor.0.bias"]
    )


def test_an_environment_that_cannot_be_restored_is_reported_once(tmp_path, train_until, caplog):
    config = small("env.id=toy_envs:Unseeded", "env.kwargs.length=50")
    train_until(config, tmp_path, 3)
    assert train(config, tmp_path)["status"] == "finished"
    assert caplog.text.count("toy_envs:Unseeded cannot be restored") == 1
    assert [line["restarted_episodes"] for line in metrics(tmp_path)] == [0, 0, 0, 4, 0, 0]


def test_a_loss_that_overflows_reaches_no_checkpoint(tmp_path):
    config = small(
        "env.id=toy_envs:Counter", "env.kwargs.reward=1e30", "algorithm.normalize_rewards=false"
    )
    with pytest.raises(NonFiniteError, match=r"value_loss is NaN or infinite in episode \d+"):
        train(config, tmp_path)
    assert [path.parent.name for path in tmp_path.glob("checkpoints/*/state*")] == ["000000"]


def test_overlap_is_one_version_behind_and_resumes_exactly(tmp_path, train_until):
    config = small("rollout.overlap=true", "storage.keep_checkpoints=1")
    train_until(config, tmp_path / "parts", 4)
    assert (
        len({train(config, tmp_path / name)["weights_digest"] for name in ("parts", "whole")}) == 1
    )
    batches = map(Batch.read, sorted(tmp_path.glob("parts/rollouts/*")))
    assert [b.rows["policy_version"].unique().item() for b in batches] == [0, 0, 1, 2, 3, 4]
