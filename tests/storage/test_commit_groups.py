"""Quick iterations reach the journal in groups, and a crash inside one loses only that group."""

import json
import shutil

import pytest
from below_flow import train, train_to
from runs import files_in, metrics, small

from rllib_lite import load_config
from rllib_lite.errors import InputError, RunError
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.storage import store
from rllib_lite.storage.history import History
from rllib_lite.storage.local import LocalStorage

LONG = ("iterations=12", "evaluation.every=null", "storage.keep_checkpoints=2")


@pytest.fixture(autouse=True)
def never_due(monkeypatch):
    """A group is written only when something else asks for it, however slow the machine is."""
    monkeypatch.setattr(store, "GROUP_SECONDS", 3600)
    monkeypatch.setattr("rllib_lite.pipeline.run.QUICK_SECONDS", 3600)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(small(*LONG), tmp_path_factory.mktemp("whole"))["weights_digest"]


@pytest.fixture
def written(monkeypatch):
    """The names of all files that are written."""
    names = []
    write = LocalStorage.write

    def noting(storage, name, content, **options):
        names.append(name)
        return write(storage, name, content, **options)

    monkeypatch.setattr(LocalStorage, "write", noting)
    return names


def advance_to(run, iteration):
    while run.store.progress is None or run.iteration < iteration:
        advance(run, directly)


def checkpoints_among(names):
    return [int(name.split("/")[1]) for name in names if name.endswith("/state.safetensors")]


def test_every_batch_is_written_but_only_the_checkpoints_that_are_kept(tmp_path, written):
    train(small(*LONG), tmp_path)
    assert sorted(set(checkpoints_among(written))) == [0, 1, 11, 12]
    assert len(list(tmp_path.glob("rollouts/*.arrow"))) == 12
    assert [line["iteration"] for line in metrics(tmp_path)] == list(range(1, 13))


def test_the_best_checkpoint_is_written_from_the_middle_of_a_group(tmp_path):
    # The policy improves, so by the lowest return an early checkpoint is the best.
    lowest = "evaluation={every: 2, episodes: 8, final_episodes: 2, lower_is_better: true}"
    train(small(*LONG, lowest), tmp_path)
    history = History.of(tmp_path)
    best = history.checkpoint("best")
    assert 1 < best.iteration < 11
    assert [history.storage.damage(file) for file in best.files] == [None] * 3


def test_a_kill_inside_a_group_loses_only_that_group(tmp_path, whole):
    with open_run(small(*LONG), tmp_path / "run") as run:
        advance_to(run, 4)
        run.store.write_waiting()
        advance_to(run, 9)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert History.of(tmp_path / "killed").summary()["iteration"] == 4
    assert train(small(*LONG), tmp_path / "killed")["weights_digest"] == whole


@pytest.mark.parametrize("lines_kept", [0, 1, 6, 9])
def test_a_group_whose_files_are_written_and_whose_lines_are_torn_does_not_count(
    tmp_path, whole, caplog, monkeypatch, lines_kept
):
    train_to(4, small(*LONG), tmp_path)
    journal = tmp_path / "journal.jsonl"
    with monkeypatch.context() as patch, open_run(small(*LONG), tmp_path) as run:
        patch.setattr(store, "prune", lambda *arguments: None)  # That comes after the lines.
        advance_to(run, 5)
        before = journal.read_bytes()
        metrics_before = (tmp_path / "metrics.jsonl").read_bytes()
        advance_to(run, 10)
        run.store.write_waiting()
    group = journal.read_bytes().removeprefix(before).splitlines(keepends=True)
    assert [json.loads(line)["kind"] for line in group] == ["stage"] * 8 + ["iteration"] * 5
    journal.write_bytes(before + b"".join(group[:lines_kept]) + group[lines_kept][:20])
    (tmp_path / "metrics.jsonl").write_bytes(metrics_before)

    assert History.of(tmp_path).summary()["iteration"] == 5
    train_to(6, small(*LONG), tmp_path)
    assert not (tmp_path / "rollouts/000009.arrow").exists()
    assert not (tmp_path / "checkpoints/000010").exists()
    assert train(small(*LONG), tmp_path)["weights_digest"] == whole
    assert [line["iteration"] for line in metrics(tmp_path)] == list(range(1, 13))
    assert "Falling back" not in caplog.text


@pytest.mark.parametrize("kept_by", ["nothing", "a pin", "keep_checkpoints"])
def test_an_older_copy_of_the_journal_is_refused_and_costs_no_file(tmp_path, kept_by):
    kept = 9 if kept_by == "keep_checkpoints" else 2
    config = small(*LONG, f"storage.keep_checkpoints={kept}")
    if kept_by == "a pin":
        train(load_config(config, "iterations=4"), tmp_path)
    else:
        train_to(4, config, tmp_path)
    older_copy = (tmp_path / "journal.jsonl").read_bytes()
    train_to(10, config, tmp_path)
    (tmp_path / "journal.jsonl").write_bytes(older_copy)
    files = files_in(tmp_path)
    with pytest.raises(InputError, match="it ends at iteration 4, but there is a checkpoint of 10"):
        train(config, tmp_path)
    assert files_in(tmp_path) == files


def test_a_large_batch_that_was_lost_before_its_commit_is_never_named(tmp_path, whole, monkeypatch):
    monkeypatch.setattr("rllib_lite.storage.held.MOST_HELD_BYTES", 0)
    make_durable = LocalStorage.make_durable

    def losing(storage, files):
        if (tmp_path / "rollouts/000005.arrow").exists():
            (tmp_path / "rollouts/000005.arrow").unlink()
            raise RunError("the copy failed")
        make_durable(storage, files)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the copy failed"):
        patch.setattr(LocalStorage, "make_durable", losing)
        train(small(*LONG), tmp_path)
    assert History.of(tmp_path).furthest == 1
    assert train(small(*LONG), tmp_path)["weights_digest"] == whole
    assert len(list(tmp_path.glob("rollouts/*"))) == 12


def test_a_group_that_cannot_be_written_is_not_overtaken_and_prunes_nothing(
    tmp_path, whole, monkeypatch
):
    write = LocalStorage.write

    def failing(storage, name, content, **options):
        if name == "rollouts/000005.arrow":
            raise RunError("cannot write")
        return write(storage, name, content, **options)

    monkeypatch.setattr(store, "GROUP_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="cannot write"):
        patch.setattr(LocalStorage, "write", failing)
        train(small(*LONG), tmp_path)
    history = History.of(tmp_path)
    assert (history.summary()["status"], history.furthest) == ("failed", 4)
    assert not any(history.storage.damage(file) for file in history.checkpoint().files)
    assert train(small(*LONG), tmp_path)["weights_digest"] == whole


class Noting:
    """A logger that notes each iteration, and the last one in the journal at that moment."""

    seen = []  # noqa: RUF012

    def __init__(self, run_dir):
        self.run_dir = run_dir

    def log(self, metrics, step):
        self.seen.append((step // 96, History.of(self.run_dir).furthest))

    def close(self):
        pass


def test_a_logger_gets_each_iteration_once_and_only_when_it_is_durable(tmp_path, monkeypatch):
    monkeypatch.setattr("toy_envs.Noting", Noting, raising=False)
    train(small(*LONG, "loggers=[toy_envs:Noting]"), tmp_path)
    assert Noting.seen == [(1, 1), *[(iteration, 12) for iteration in range(2, 13)]]
