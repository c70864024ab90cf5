"""Files that the arguments of the user's code name are data, and their change makes a new run."""

import hashlib
import json
import time
from pathlib import Path

import pytest
from below_flow import evaluate, finish, retrain, train, train_to
from runs import brief, files_in

from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.sweeps import members_of
from rllib_lite.pipeline.dependencies import Dependencies
from rllib_lite.pipeline.opening import open_run
from rllib_lite.user_code import named_files

PRICES = "users_code:Prices"
BONUS = json.dumps([{"users_code:Bonus": {"path": "data/p.txt"}}])


@pytest.fixture(autouse=True)
def price():
    """Writes data/p.txt, and gives a function that writes another number there."""
    Path("data").mkdir()

    def write(number, name="data/p.txt"):
        Path(name).write_text(str(number))

    write(1)
    return write


@pytest.mark.parametrize(
    "config",
    [
        brief(PRICES, path="data/p.txt"),
        brief(PRICES, path="data"),
        brief(PRICES, path="."),
        brief(PRICES, path="data/*.txt"),
        brief(PRICES, path=["data/p.txt"]),
        brief(PRICES, path={"data/p.txt": 1}),
        brief(PRICES, f"env.wrappers={BONUS}"),
        brief(PRICES, path="data/[pq].txt"),
    ],
    ids=["file", "folder", "project", "pattern", "list", "key", "wrapper", "brackets"],
)
def test_a_changed_file_gives_a_new_result(price, config):
    first = train(config)
    assert train(config) == first
    price(2)
    second = train(config)
    assert (first["eval_return"], second["eval_return"]) == (1, 2)
    assert train(config) == second
    price(1)
    assert train(config) == first


def test_a_file_that_only_evaluation_reads_has_the_run_evaluated_again(price):
    config = brief(PRICES, "evaluation.env.kwargs.path=data/p.txt")
    first = train(config)
    price(2)
    again = train(config)
    assert (again["run_dir"], again["weights_digest"]) == (
        first["run_dir"],
        first["weights_digest"],
    )
    assert again["eval_return"] == again["compared_with"]["random"]["score"] == 2


@pytest.mark.parametrize("name", ["downloaded/p.txt", "data/day1.txt"])
def test_a_file_beside_those_that_the_code_makes_is_still_data(price, name):
    price(1, "data/day1.txt")
    config = brief("users_code:Downloads", path=name, folder=str(Path(name).parent))
    first = train(config)
    assert train(config) == first
    price(2, name)
    assert train(config)["eval_return"] == 2


def test_a_file_that_is_added_to_a_folder_or_appears_is_a_change(price):
    config = brief(PRICES, path="data", optional="extra.csv")
    folders = [train(config)["run_dir"]]
    price(5, "data/q.txt")
    folders.append(train(config)["run_dir"])
    price(5, "extra.csv")
    folders.append(train(config)["run_dir"])
    assert len(set(folders)) == 3


@pytest.mark.parametrize("iteration", [1, 2])
def test_a_run_that_is_named_refuses_other_data(price, iteration):
    config = brief(PRICES, path="data/p.txt")
    train_to(iteration, config, "run")
    price(2)
    before = files_in("run")
    with pytest.raises(InputError, match=r"other data: data/p.txt changed.*another --run-dir"):
        train(config, "run")
    assert files_in("run") == before


def test_a_source_file_counts_as_code(price, caplog):
    config = brief(PRICES, path="rules.py")
    price("PRICE = 1", "rules.py")
    unfinished = train_to(1, config)
    price("PRICE = 2", "rules.py")
    finished = train(config)
    assert (finished["run_dir"], finished["eval_return"]) == (unfinished["run_dir"], 2)
    assert "rules.py changed after iteration 1" in caplog.text
    assert train(config) == finished
    price("PRICE = 3", "rules.py")
    assert train(config)["run_dir"] != finished["run_dir"]


def test_evaluate_and_a_sweep_notice_a_changed_file(price, caplog):
    config = brief(PRICES, path="data/p.txt")
    (member,) = members_of(config, {}, [0], Path("sweep"))
    train(config, member.run_dir)
    price(2)
    assert evaluate(member.run_dir, 2)["mean_return"] == 2
    assert "data/p.txt changed since the run was trained" in caplog.text
    assert not members_of(config, {}, [0], Path("sweep"))[0].is_done


def test_skip_unchanged_sees_the_data_and_not_the_log(price):
    def tick():
        config = brief(PRICES, path="data", log="data/log.csv", after=10)
        return retrain(config, "job", skip_unchanged=True, keep_runs=1)["event"]

    assert [tick(), tick()] == ["promoted", "skipped"]
    price(2)
    assert [tick(), tick()] == ["rejected", "skipped"]


def test_a_killed_tick_whose_data_has_changed_makes_way_for_a_new_one(price, monkeypatch):
    def killed(self, run, name, start):
        run.listeners.append(lambda metrics: exit())
        finish(run)

    config = brief(PRICES, path="data/p.txt")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("below_flow.Host.train", killed)
        retrain(config, "job")
    price(2)
    assert retrain(config, "job")["verdict"]["candidate_return"] == 2
    assert "data/p.txt changed" in Job.of("job").read().history[0].reason


@pytest.mark.parametrize(
    ("log", "how", "after", "exists"),
    [
        ("log.csv", "append", 0, False),
        ("log.csv", "append", 10, True),
        ("data/log.csv", "append", 10, True),
        ("data", "new files", 0, False),
        ("data", "temporary files", 0, False),
        ("log.parquet", "natively", 0, True),
        ("log.parquet", "natively", 10, False),
    ],
)
def test_what_the_code_writes_makes_no_run_new(price, log, how, after, exists):
    def config(seed):
        return brief(PRICES, f"seed={seed}", path="data", log=log, how=how, after=after)

    if exists:
        Path(log).write_text("from before")
    unfinished = train_to(1, config(0))
    train(config(1))
    finished = train(config(0))
    assert finished["run_dir"] == unfinished["run_dir"]
    assert train(config(2)) == train(config(2))
    assert train(config(0)) == train(config(0), finished["run_dir"]) == finished
    price(2)
    assert train(config(0))["eval_return"] == 2


@pytest.mark.slow
def test_a_worker_records_what_it_writes_before_any_kill(ray_cluster):
    Path("log.csv").write_text("from before")
    config = brief(PRICES, "rollout.workers=1", log="log.csv", after=10)
    with open_run(config, "run") as run:
        finish(run)
        assert '"output": "log.csv"' in next(Path("run/inputs").glob("written-*")).read_text()


def test_data_that_another_program_refreshes_during_a_run_is_still_data(price):
    config = brief(PRICES, path="data/p.txt")
    with open_run(config) as run:
        run.listeners.append(lambda metrics: price(2))
        first = finish(run)
    assert train(config)["run_dir"] != first["run_dir"]


def test_a_file_that_is_opened_for_writing_and_only_read_is_still_data():
    config = brief("users_code:Mapped", path="table.bin")
    for number in (1, 2):
        Path("table.bin").write_bytes(bytes([number]))
        assert train(config)["eval_return"] == number


def test_text_that_is_no_path_names_nothing():
    texts = {"separator": "/", "decimal": ".", "blank": "", "any": "*", "long": "a" * 3000}
    files = Dependencies.of(brief(PRICES, **texts, skip="${literal:data}")).files
    assert not any(files.values())


def test_a_large_file_is_read_once(monkeypatch):
    Path("data/large.bin").write_bytes(bytes(2**21))
    time.sleep(0.05)  # A file that was written just now could change again unnoticed.
    config = brief(PRICES, path="data")
    before = Dependencies.of(config).files
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("it was read again"))
        assert Dependencies.of(config).files == before
    Path("data/large.bin").write_bytes(b"1" * 2**21)
    assert Dependencies.of(config).files != before


def test_a_folder_with_too_many_files_is_refused(price, monkeypatch):
    monkeypatch.setattr(named_files, "MOST_FILES", 1)
    price(1, "data/q.txt")
    with pytest.raises(InputError, match=r"env.kwargs.path names data.*limit of 1 files"):
        train(brief(PRICES, path="data"))
