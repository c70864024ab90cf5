"""A run ends by comparing its policy with the start, random actions and the user's baseline."""

import shutil
import sys
from pathlib import Path

import pytest
from below_flow import evaluate, finish, retrain, train
from builders import config_for
from runs import IN_PROCESS
from small_tasks.rules import Pay

from rllib_lite.cli.printing import history_text, summary_text
from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.pipeline.opening import open_run
from rllib_lite.reports import artifacts
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History

RULES = "small_tasks.rules"
QUICK = ("iterations=1", "rollout.envs=4", "rollout.steps=8", "evaluation.every=null", *IN_PROCESS)
# In a group, all episodes have the same luck, so a few iterations find the best action.
LEARNS = ("iterations=4", "rollout.mode=groups", "algorithm.estimator=grpo")


def pay(*overrides, baseline=None, **kwargs):
    named = [f"evaluation.baseline={RULES}:{baseline}"] if baseline else []
    return config_for(f"{RULES}:Pay", *QUICK, *LEARNS, *named, *overrides, **kwargs)


def test_the_references_play_the_same_episodes_and_every_view_says_so(tmp_path):
    summary = train(pay(baseline="three"), tmp_path / "run")
    compared = summary["compared_with"]
    assert compared["baseline"] == {
        "score": pytest.approx(summary["eval_return"] - 1),
        "difference_interval": [1, 1],
        "result": "better",
    }
    low, high = compared["random"]["difference_interval"]
    assert 1 < low < 1.5 < high < 2
    first = evaluate(tmp_path / "run", checkpoint="first")
    assert compared["start"]["score"] == pytest.approx(first["mean_return"])
    assert "start" not in first["compared_with"]  # They are not compared with themselves.
    assert evaluate(tmp_path / "run")["compared_with"] == compared

    sentence = "Better than the baseline by 1 (95% interval 1 to 1)"
    assert sentence in summary_text(summary)
    page = artifacts.run_summary(History.of(tmp_path / "run"), Headline("")).data
    assert sentence in page.replace("\\", "")
    write_report([tmp_path / "run"], tmp_path / "report.html")
    assert sentence in (tmp_path / "report.html").read_text()


def test_a_reference_plays_once_unless_its_results_are_damaged(tmp_path):
    def resets_in(work):
        before = Pay.resets
        work()
        return Pay.resets - before

    compared = train(pay(baseline="three"), tmp_path)["compared_with"]
    assert resets_in(lambda: evaluate(tmp_path)) == 100 + 5  # The rule is checked.
    next(tmp_path.glob("evaluations/random-*")).write_bytes(b"PAR1")
    assert resets_in(lambda: evaluate(tmp_path)) == 200 + 5
    assert evaluate(tmp_path)["compared_with"] == compared
    played = {path: path.stat().st_mtime_ns for path in tmp_path.glob("evaluations/[rs]*")}
    train(pay("iterations=5", baseline="three"), tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("evaluations/[rs]*")} == played


def test_runs_of_one_search_play_a_reference_once_for_each_seed(tmp_path):
    shared = {}

    def member(name, *overrides):
        """The run's comparisons, and how many episodes it played."""
        before = Pay.resets
        with open_run(pay(*overrides), tmp_path / name) as run:
            run.shared_results = shared
            return finish(run)["compared_with"], Pay.resets - before

    _, first_episodes = member("first")
    second, second_episodes = member("second", "algorithm.learning_rate=0.01")
    _, episodes_of_another_seed = member("third", "seed=1")
    assert (second_episodes, episodes_of_another_seed) == (first_episodes - 200, first_episodes)
    alone = train(pay("algorithm.learning_rate=0.01"), tmp_path / "alone")
    assert second == alone["compared_with"]
    assert len(list(tmp_path.glob("second/evaluations/[rs]*"))) == 2


def test_a_rule_that_reads_a_file_is_judged_by_what_that_holds_now(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("from_a_file.py").write_text(
        "from pathlib import Path\ndef rule(obs): return int(Path('action').read_text())"
    )
    results = []
    Path("action").write_text("3")
    train(pay("evaluation.baseline=from_a_file:rule"), "run")
    for action in ("3", "4", "no number"):
        Path("action").write_text(action)
        results.append(evaluate("run")["compared_with"].get("baseline", {}).get("result"))
    assert results == ["better", "unclear", None]
    assert "There is no comparison with `baseline`" in caplog.text


def test_a_baseline_whose_model_is_gone_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "gone.py").write_text("from custom_models import *")
    scored_once = (*QUICK, "iterations=0", "evaluation.final_episodes=1")
    train(config_for("CartPole-v1", *scored_once, "model.id=gone:Shortcut"), tmp_path / "other")
    (tmp_path / "gone.py").unlink()
    monkeypatch.delitem(sys.modules, "gone")
    config = config_for("CartPole-v1", *QUICK, f"evaluation.baseline={tmp_path / 'other'}")
    with pytest.raises(InputError, match=r"baseline is .*other, which cannot play here"):
        train(config, tmp_path / "run")


def test_another_baseline_judges_a_finished_run_again(tmp_path):
    before = train(pay(), tmp_path)
    assert before["compared_with"].keys() == {"start", "random"}
    after = train(pay(baseline="four"), tmp_path)
    assert after["weights_digest"] == before["weights_digest"]
    assert after["compared_with"]["baseline"]["result"] == "unclear"


def test_a_run_of_another_model_is_a_baseline_also_once_it_is_deleted(tmp_path):
    other = train(pay("model.hidden=[8]", "model.memory=gru", "iterations=1"), tmp_path / "other")
    config = pay(f"evaluation.baseline={tmp_path / 'other'}")
    compared = train(config, tmp_path / "run")["compared_with"]
    assert compared["baseline"]["score"] == pytest.approx(other["eval_return"])
    shutil.rmtree(tmp_path / "other")
    assert train(config, tmp_path / "run")["compared_with"] == compared
    assert "baseline" in evaluate(tmp_path / "run", episodes=7)["compared_with"]


def test_the_verdict_goes_by_the_figure_that_chooses_the_best(tmp_path):
    by_cost = ("evaluation.best_by=info.cost", "evaluation.lower_is_better=true")
    summary = train(pay(*by_cost, baseline="two"), tmp_path)
    assert summary["compared_with"]["baseline"] == {
        "score": 3,
        "difference_interval": [-2, -2],
        "result": "better",
    }
    assert "In info.cost, better than the baseline by 2" in summary_text(summary)


def test_random_actions_and_a_rule_heed_the_mask(tmp_path):
    config = pay("env.action_mask=true", baseline="highest_legal", mask=[0, 0, 1, 0])
    compared = train(config, tmp_path)["compared_with"]
    assert [one["difference_interval"] for one in compared.values()] == [[0, 0]] * 3


def test_actions_with_every_kind_of_part(tmp_path):
    overrides = (f"evaluation.baseline={RULES}:panel_rule", "evaluation.final_episodes=400")
    compared = train(config_for(f"{RULES}:Panel", *QUICK, *overrides), tmp_path)["compared_with"]
    assert compared["baseline"]["score"] == 200 + 2 + 2 + 1 + 2
    assert compared["random"]["score"] == pytest.approx(154.5, abs=4)


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (f"{RULES}:five", r"returned 5; return an action of Discrete\(4, start=1\)"),
        (f"{RULES}:forgets_to_return", "returned None"),
        (f"{RULES}:raises", r'(?s)raised an error.*return obs\["price"\]'),
        (
            f"{RULES}:two",
            r"which the action mask rules out. Give it a parameter action_mask.*"
            r"mask is \[1 0 1 1\]",
        ),
        (f"{RULES}:thre", "Did you mean three"),
        ("runs/nowhere", "does not exist; give a run directory, or a function"),
        ("rules.py", "write rules:NAME"),
    ],
)
def test_a_bad_baseline_is_refused_before_training(tmp_path, baseline, message):
    config = pay("env.action_mask=true", f"evaluation.baseline={baseline}", mask=[1, 0, 1, 1])
    with pytest.raises(InputError, match=message):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_of_other_spaces_is_no_baseline(tmp_path):
    train(config_for(f"{RULES}:Panel", *QUICK, "evaluation.final_episodes=1"), tmp_path / "other")
    with pytest.raises(InputError, match="cannot play this run's episodes: observation_space"):
        train(pay(f"evaluation.baseline={tmp_path / 'other'}"), tmp_path / "run")


def test_a_first_candidate_must_beat_the_baseline(tmp_path):
    tick = retrain(pay(baseline="four"), tmp_path)
    assert (tick["event"], tick["champion"]) == ("rejected", None)
    assert not (tmp_path / "champion").exists()
    tick = retrain(pay(baseline="three"), tmp_path)
    assert (tick["event"], tick["verdict"]["against"]) == ("promoted", "baseline")
    assert history_text(Job(tmp_path).summary()).count(", baseline ") == 2


def test_a_tick_is_not_skipped_once_the_baseline_has_other_weights(tmp_path):
    train(pay("iterations=1"), tmp_path / "other")
    config = pay(f"evaluation.baseline={tmp_path / 'other'}", "iterations=1")
    retrain(config, tmp_path / "job")
    assert retrain(config, tmp_path / "job", skip_unchanged=True)["event"] == "skipped"
    train(pay("iterations=2"), tmp_path / "other")
    assert retrain(config, tmp_path / "job", skip_unchanged=True)["event"] != "skipped"
