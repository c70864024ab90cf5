"""Runs, evaluations and retraining jobs that have a log and no environment.

The tests that fit models of their own are run by `make estimates`.
"""

import html
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from below_flow import evaluate, retrain, train, train_to
from runs import offline, small
from small_tasks.coin_logs import COLUMNS, coin_log

from rllib_lite.cli.printing import evaluation_text, history_text, summary_text, tick_text
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.estimates.steps import FlatSpace, read_steps
from rllib_lite.jobs.champions import Job
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.verdict.estimating import fit_log
from rllib_lite.reports.headlines import of_ended_run
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.reports.ranking import entry_of
from rllib_lite.storage.history import History
from rllib_lite.storage.layout import is_run_file
from rllib_lite.storage.records import line_of

LEARNS = "algorithm.updates=150", "algorithm.learning_rate=5e-3", "algorithm.minibatch_size=128"
BASELINE = "evaluation.baseline=small_tasks.coin_logs:always_one"


def cloning(data, *overrides):
    return offline(data, COLUMNS, *LEARNS, "offline.estimate=true", *overrides)


def saved(table, path):
    pyarrow.csv.write_csv(pa.table(table), path)
    return path


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return saved(coin_log(300), tmp_path_factory.mktemp("log") / "coins.csv")


@pytest.fixture(scope="module")
def run_dir(log):
    """Cloning a log that is right 7 times in 10 gives a policy that is always right."""
    train(cloning(log, BASELINE), log.with_name("run"))
    return log.with_name("run")


def test_a_run_ends_with_an_estimate_of_its_true_return(run_dir):
    summary = History.of(run_dir).summary()
    estimate = summary["estimate"]
    assert (estimate["result"], estimate["episodes"]) == ("better", 29)
    assert estimate["interval"][0] < estimate["return"] < estimate["interval"][1]
    assert estimate["return"] == pytest.approx(12, abs=1)
    assert estimate["outside_log"] < 0.05
    held_out = Batch.read(run_dir / "offline/held-out-000001.arrow").rows["episode_return"]
    assert estimate["logged_return"] == pytest.approx(held_out.mean().item())
    baseline = summary["compared_with"]["baseline"]
    assert (baseline["score"], baseline["result"]) == (pytest.approx(4, abs=1), "better")
    assert all(is_run_file(name) for name in History.of(run_dir).storage.files())


def test_an_estimate_is_called_one_wherever_it_is_shown(run_dir, tmp_path):
    history = History.of(run_dir)
    summary = history.summary()
    assert summary["eval_return"] is None
    assert {line["eval_return"] for line in history.metrics()} == {None}
    assert "Estimated to be better than the logging policy" in summary_text(summary)
    assert of_ended_run(summary).tags[1] == "estimate beats log"
    assert entry_of(history, "", "", "")["metric"] == "estimated return"
    write_report([run_dir], tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text())
    assert "Estimates from coins.csv" in page
    assert "final return" not in page
    assert "<td>signal</td>" in page


def test_the_details_show_what_is_predictable_and_where_the_policy_differs(run_dir):
    estimate = History.of(run_dir).estimate
    ratios = {
        each["column"]: each["error"] / each["naive_error"] for each in estimate.column_errors
    }
    assert (ratios["day"], ratios["signal"]) == (0, pytest.approx(1, abs=0.1))
    assert ratios["reward"] < 0.35
    (difference,) = estimate.action_differences
    assert (difference["column"], difference["share"]) == ("signal", pytest.approx(0.3, abs=0.1))
    assert [difference["stretches"][end]["policy"] for end in (0, -1)] == [0, 1]


@pytest.mark.slow
def test_evaluate_gives_the_runs_own_estimate_and_scores_other_checkpoints(run_dir):
    evaluation = evaluate(run_dir)
    assert evaluation["estimate"] == History.of(run_dir).summary()["estimate"]
    assert evaluation["mean_return"] is None
    assert "estimated return" in evaluation_text(evaluation)
    assert (
        evaluate(run_dir, checkpoint="first")["estimate"]["return"]
        != evaluation["estimate"]["return"]
    )
    with pytest.raises(InputError, match="episodes does not apply to an estimate"):
        evaluate(run_dir, episodes=5)


@pytest.mark.slow
def test_a_policy_far_outside_a_newer_log_is_unclear(run_dir, tmp_path):
    newer = coin_log(300, right_if_up=0)
    newer["euros"] = newer.pop("reward")
    path = saved(newer, tmp_path / "newer.csv")
    estimate = evaluate(run_dir, data=path, columns="{obs: [day, signal], reward: euros}")[
        "estimate"
    ]
    assert (estimate["result"], estimate["trusted"]) == ("unclear", False)
    assert estimate["outside_log"] == pytest.approx(0.5, abs=0.1)
    assert "actions that the log hardly tries" in estimate["reason"]
    assert not list(run_dir.glob("estimates/.*"))


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (coin_log(300, right_if_up=1, right_if_down=0), "the same action in every step"),
        pytest.param(coin_log(300, 1, 1), "no variety in its actions", marks=pytest.mark.slow),
        (coin_log(5), "The log has 5 whole episodes"),
    ],
)
def test_a_log_that_cannot_support_a_decision_gives_unclear(tmp_path, table, reason):
    config = cloning(saved(table, tmp_path / "log.csv"), "offline.action_space.n=2", "iterations=1")
    summary = train(config, tmp_path / "run")
    assert (summary["estimate"]["result"], summary["estimate"]["trusted"]) == ("unclear", False)
    assert reason in summary["estimate"]["reason"]
    assert "Unclear" in summary_text(summary)
    assert entry_of(History.of(tmp_path / "run"), "", "", "") is None


def test_a_log_without_rewards_has_no_estimate(tmp_path):
    table = coin_log(60)
    del table["reward"]
    config = cloning(saved(table, tmp_path / "log.csv"), "iterations=1")
    assert train(config, tmp_path / "run")["estimate"] is None
    with pytest.raises(InputError, match="the log has no rewards"):
        evaluate(tmp_path / "run")


def test_the_reward_of_a_row_that_only_closes_its_episode_is_counted(tmp_path):
    table = coin_log(3)
    del table["done"]
    train_to(0, cloning(saved(table, tmp_path / "log.csv"), "offline.holdout=0"), tmp_path / "run")
    history = History.of(tmp_path / "run")
    obs, actions = map(FlatSpace, history.inputs.env_spaces, ("obs", "action"))
    steps = read_steps(history.storage, history.data.logs, obs, actions, most_steps=100)
    assert len(steps) == 21
    assert steps.rewards.sum().item() == pytest.approx(table["reward"].sum())


def test_a_broken_rule_is_refused_before_training(log, tmp_path):
    with pytest.raises(InputError, match="coin_logs:needs_a_dict, raised an error"):
        train(
            cloning(log, "evaluation.baseline=small_tasks.coin_logs:needs_a_dict"), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_that_ends_after_the_fit_does_not_fit_again(log, run_dir, tmp_path):
    config = cloning(log, BASELINE)
    train_to(config.iterations, config, tmp_path)
    with open_run(config, tmp_path) as run:
        assert not fit_log(run.iteration, run).cached
    with open_run(config, tmp_path) as run:
        assert fit_log(run.iteration, run).cached
    assert train(config, tmp_path)["estimate"] == History.of(run_dir).summary()["estimate"]


@pytest.mark.parametrize("ids", ["numbers", "text", "none"])
def test_episodes_stay_on_their_side_as_files_come_and_go(tmp_path, ids):
    folder = tmp_path / "logs"
    folder.mkdir()

    def add(name, first_id):
        table = coin_log(100, first_id=first_id)
        if ids == "text":
            table["episode"] = [f"week {number}" for number in table["episode"]]
        if ids == "none":
            del table["episode"]
        saved(table, folder / name)

    def sides(name):
        train_to(0, cloning(folder), tmp_path / name)
        files = (f"{name}/offline/{side}-000001.arrow" for side in ("training", "held-out"))
        return [set(Batch.read(tmp_path / file).rows["episode_return"].tolist()) for file in files]

    add("b.csv", 200)
    add("c.csv", 300)
    training, held_out = sides("before")
    (folder / "b.csv").unlink()
    add("a.csv", 17)
    later_training, later_held_out = sides("after")
    assert not (training & later_held_out or held_out & later_training)
    assert len(held_out & later_held_out) in range(3, 18)


@pytest.mark.slow
def test_a_job_on_growing_logs_promotes_a_better_candidate_and_no_damaged_one(tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    job = tmp_path / "job"

    def tick(table, *overrides):
        saved(table, logs / f"from-{table['episode'][0]}.csv")
        entry = retrain(cloning(logs, *overrides), job)
        assert entry["event"] in tick_text(entry)
        return entry["event"], entry["verdict"]

    event, verdict = tick(coin_log(10, 0.6, 0.3))
    assert (event, verdict["candidate_return"]) == ("rejected", None)

    # Cloning is right only on positive signals, which earns 4 where the log earns 0.
    event, verdict = tick(coin_log(390, 0.6, 0.3, first_id=10))
    assert (event, verdict["against"]) == ("promoted", "log")
    assert verdict["candidate_return"] == pytest.approx(4, abs=1.5)

    event, verdict = tick(coin_log(400, 0.95, 0.95, first_id=400))
    assert (event, verdict["against"]) == ("promoted", "champion")
    assert verdict["candidate_return"] == pytest.approx(12, abs=1.5)
    champion_return = verdict["candidate_return"]

    event, verdict = tick(coin_log(20, first_id=800), "algorithm.learning_rate=10")
    assert (event, verdict["champion_return"]) == (
        "rejected",
        pytest.approx(champion_return, abs=0.5),
    )
    assert "The log has 10 whole episodes" in history_text(Job.of(job).summary())

    shutil.rmtree(job / "candidates")
    assert evaluate(job / "champion")["estimate"]["result"] == "better"


def test_a_candidate_keeps_the_champions_action_space_as_the_log_grows(tmp_path):
    table = coin_log(10)
    table["action"] = np.linspace(0.5, 1.5, len(table["day"]))
    train(cloning(saved(table, tmp_path / "first.csv"), "iterations=1"), tmp_path / "first")
    table["action"][0] = 0.4
    train(
        cloning(saved(table, tmp_path / "later.csv"), "iterations=1"),
        tmp_path / "later",
        tmp_path / "first",
    )
    assert History.of(tmp_path / "later").inputs.env_spaces[1].low == 0.5

    table["action"][0] = 3
    far = saved(table, tmp_path / "far.csv")
    with pytest.raises(InputError, match=r"far beyond.*offline\.action_space"):
        train(cloning(far), tmp_path / "far", tmp_path / "first")
    with pytest.raises(InputError, match="far beyond"):
        evaluate(tmp_path / "first", data=far)


def test_files_that_each_have_the_same_few_ids_are_held_out_too(tmp_path):
    (tmp_path / "logs").mkdir()
    for night in range(30):
        table = coin_log(3, first_id=3 * night)
        table["episode"] %= 3
        saved(table, tmp_path / f"logs/{night}.csv")
    train_to(0, cloning(tmp_path / "logs"), tmp_path / "run")
    assert len(Batch.read(tmp_path / "run/offline/held-out-000001.arrow")) in range(4, 16)


@pytest.mark.slow
def test_one_action_an_episode_that_the_log_never_takes_makes_a_doubt(tmp_path):
    table = coin_log(150, days=24)
    settings = (
        "evaluation.baseline=small_tasks.coin_logs:opening_with_two",
        "offline.action_space.n=3",
    )
    summary = train(cloning(saved(table, tmp_path / "log.csv"), *settings), tmp_path / "run")
    assert "nowhere in the log in 100% of its episodes" in summary["estimate"]["baseline_reason"]


@pytest.mark.slow
def test_a_policy_from_a_simulator_is_estimated_from_a_log_of_that(tmp_path):
    train(small("iterations=60", "algorithm.learning_rate=1e-9"), tmp_path)
    true_return = evaluate(tmp_path)["mean_return"]
    estimate = evaluate(tmp_path, data=tmp_path)["estimate"]
    assert estimate["logged_return"] == pytest.approx(22, abs=5)  # That of random actions.
    assert not estimate["trusted"] or estimate["return"] == pytest.approx(true_return, rel=0.2)


def test_a_sweep_ranks_only_the_estimates_that_are_trusted(log, run_dir, tmp_path):
    def copy_with(name, **changes):
        copied = shutil.copytree(run_dir, tmp_path / name)
        *entries, ending = map(json.loads, (copied / "journal.jsonl").read_text().splitlines())
        entries[0]["config"]["algorithm"]["updates"] = len(name)
        ending["estimate"] |= changes
        (copied / "journal.jsonl").write_bytes(b"".join(map(line_of, [*entries, ending])))
        shutil.rmtree(copied / "estimates")  # The ranking then goes by the journal's mean.
        return copied

    runs = [copy_with("low", mean_return=5), run_dir, copy_with("wild", mean_return=99, doubt="!")]
    (winner,) = write_report(runs, tmp_path / "report.html")["winners"]
    assert (winner["label"], winner["figure"]) == ("algorithm.updates=150", "estimated return")
    assert winner["mean"] == pytest.approx(History.of(run_dir).estimate.mean_return)
