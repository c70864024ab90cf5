"""Training and evaluating on a data set, from config to stored run."""

import json
import re
from collections import Counter

import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from below_flow import evaluate, train
from runs import cli, metrics, small

from rllib_lite import flows, load_config
from rllib_lite.errors import InputError
from rllib_lite.pipeline.folders import default_run_dir

GROUPS = ("rollout.mode=groups", "algorithm.estimator=grpo")
STEADY = ("algorithm.learning_rate_schedule=constant", "algorithm.clip_schedule=constant")


def quiz_rows(count, **more):
    rows = ({"id": f"{n:03}", "length": 3 * n % 5 + 1, "stake": n % 3} for n in range(count))
    return [row | more for row in rows]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def quiz(path, *overrides):
    return small("env.id=toy_envs:Quiz", f"env.problems={path}", *STEADY, *overrides)


def played(run_dir):
    """The problem of each group, in the order of the groups."""
    table = ds.dataset(run_dir / "rollouts", format="arrow").to_table(["group_id", "problem_id"])
    pairs = sorted(set(zip(*table.to_pydict().values(), strict=True)))
    assert len({group for group, _ in pairs}) == len(pairs)
    return [problem for _, problem in pairs]


def results(evaluation):
    return pq.read_table(evaluation["results"]).to_pylist()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiz")
    data = write(folder / "quiz.jsonl", quiz_rows(40))
    return folder / "run", train(quiz(data, *GROUPS, "evaluation.holdout=0.25"), folder / "run")


@pytest.mark.parametrize(
    "overrides",
    [GROUPS, (*GROUPS, "filter={include_zero: false, ratio: 1, min_groups: 3, max_rounds: 3}"), ()],
    ids=["groups", "dynamic sampling", "steps"],
)
def test_training_walks_shuffled_epochs_and_resumes_in_place(tmp_path, overrides):
    data, ids = write(tmp_path / "quiz.jsonl", quiz_rows(8)), [f"{n:03}" for n in range(8)]
    whole = train(quiz(data, *overrides), tmp_path / "whole")
    order = played(tmp_path / "whole")
    assert sorted(order[:8]) == sorted(order[8:16]) == sorted(order[16:24]) == ids
    assert ids != order[:8] != order[8:16]
    if len(overrides) == 3:
        assert {line["rounds"] for line in metrics(tmp_path / "whole")} >= {1, 2}
    for iterations in (2, 3, 6):  # With four groups in each, an epoch ends after the second.
        parts = train(quiz(data, *overrides, f"iterations={iterations}"), tmp_path / "parts")
    assert (parts["weights_digest"], played(tmp_path / "parts")) == (whole["weights_digest"], order)


def test_held_out_problems_are_evaluated_once_each_and_never_trained_on(trained):
    run_dir, summary = trained
    evaluation = evaluate(run_dir)
    held_out = [row["problem_id"] for row in results(evaluation)]
    assert 5 <= len(held_out) == len(set(held_out)) == evaluation["episodes"] <= 15
    assert not set(held_out) & set(played(run_dir))
    assert evaluation["mean_return"] == summary["eval_return"]
    low, high = evaluation["return_interval"]
    assert low < summary["eval_return"] < high
    assert summary["eval_interval"] == [low, high]


def test_the_data_is_part_of_the_runs_identity(tmp_path, caplog):
    data, run_dir = write(tmp_path / "quiz.jsonl", quiz_rows(8)), tmp_path / "run"
    home = default_run_dir(quiz(data))
    train(quiz(data, "iterations=1"), run_dir)
    assert "Evaluation plays the problems that are trained on" in caplog.text

    moved = data.rename(tmp_path / "moved.jsonl")
    assert default_run_dir(quiz(moved)) == home
    assert train(quiz(data, "iterations=2"), run_dir)["iteration"] == 2
    assert "goes on with its own copy" in caplog.text
    (run_dir / "problems/training.arrow").write_text("damaged")
    assert train(quiz(moved, "iterations=3"), run_dir)["iteration"] == 3

    write(moved, quiz_rows(9))
    assert default_run_dir(quiz(moved)) != home
    with pytest.raises(InputError, match=r"other data: env.problems, .*moved.jsonl, has changed"):
        train(quiz(moved), run_dir)


def test_a_problem_is_scored_the_same_wherever_it_stands(tmp_path, trained):
    forward = evaluate(trained[0], problems=write(tmp_path / "a.jsonl", quiz_rows(60)))
    backward = evaluate(trained[0], problems=write(tmp_path / "b.jsonl", quiz_rows(60)[::-1]))
    assert results(forward) == results(backward)[::-1]
    assert [(row["problem_id"], row["length"]) for row in results(forward)] == [
        (row["id"], row["length"]) for row in quiz_rows(60)
    ]


@pytest.mark.slow
def test_killing_a_worker_changes_no_row(tmp_path, trained, ray_cluster, prefect):
    log, fatal = tmp_path / "log", tmp_path / "fatal"
    rows = quiz_rows(1000, log=str(log))
    rows[610]["fatal"] = str(fatal)
    data = write(tmp_path / "thousand.jsonl", rows)
    undisturbed = results(evaluate(trained[0], problems=data, workers=0))
    assert [row["problem_id"] for row in undisturbed] == [row["id"] for row in rows]

    log.unlink()
    fatal.touch()
    assert results(flows.evaluate(trained[0], problems=data, workers=2)) == undisturbed
    ids, processes = map(Counter, zip(*map(str.split, log.read_text().splitlines()), strict=True))
    assert (fatal.exists(), len(processes), ids["610"]) == (False, 4, 2)
    assert ids.total() <= 1000 + 2 * 25  # Only the chunks in flight were played again.


@pytest.mark.slow
def test_the_command_numbers_rows_that_have_no_id(tmp_path, trained, prefect):
    (tmp_path / "mine.csv").write_text("Length;Stake\n2;0\n\n3;1,5\n")
    done = cli("evaluate", trained[0], "--problems", tmp_path / "mine.csv", "--json", env=prefect)
    found = [(row["problem_id"], row["length"]) for row in results(json.loads(done.stdout))]
    assert found == [(0, 2), (1, 3)]
    assert not list((trained[0] / "evaluations").glob(".*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes is 0; give 1 or more"),
        ({"episodes": 5, "problems": "a.csv"}, "both episodes and problems"),
        ({"problems": "nowhere.csv"}, "nowhere.csv does not exist"),
    ],
)
def test_a_bad_request_is_refused(trained, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        evaluate(trained[0], **arguments)


def test_bad_data_leaves_no_run_directory(tmp_path):
    data = write(tmp_path / "quiz.jsonl", quiz_rows(2))
    with pytest.raises(InputError, match=r"leaves 2 problems .* and 0 for evaluation"):
        train(quiz(data, "evaluation.holdout=0.001"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_example_beats_twap_on_held_out_orders(tmp_path):
    config = load_config(
        "order-execution-ppo", "iterations=8", "rollout.workers=0", "learner.workers=0"
    )
    assert train(config, tmp_path)["eval_interval"][0] > 0


def test_held_out_problems_that_occur_in_training_are_counted(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,length,stake\n1,2,5\n2,3,5\n3,4,5\n")
    (tmp_path / "b.csv").write_text("stake,length,id\n5,9,1\n5,3,x\n5,4,y\n")
    data = (f"env.problems={tmp_path / 'a.csv'}", f"evaluation.problems={tmp_path / 'b.csv'}")
    train(small("env.id=toy_envs:Quiz", "iterations=1", *data), tmp_path / "run")
    assert "2 of the 3 held-out problems also occur in training" in caplog.text
    assert "Their ids: x, y." in caplog.text
    evaluate(tmp_path / "run", problems=tmp_path / "a.csv")
    assert "3 of the 3 held-out problems also occur in training" in caplog.text
