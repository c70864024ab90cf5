"""Whole searches below the flow, mostly on a hill whose top is known."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from below_flow import SearchHost, train, train_to, tune
from runs import brief, files_in, small
from small_tasks import hill as hill_module

from rllib_lite import load_config
from rllib_lite.cli.printing import search_text
from rllib_lite.errors import DiskFullError, InputError, RunError
from rllib_lite.jobs.tuning.scores import final_scores
from rllib_lite.jobs.tuning.search import Search
from rllib_lite.reports.search.charts import scores_by_setting
from rllib_lite.reports.search.report import write_search_report
from rllib_lite.storage.history import History

X = {"env.kwargs.x": "linear(0.0, 10.0)"}
SAMPLE = Path(__file__).parents[1] / "samples/search-v1"


def hill(*overrides, **kwargs):
    settings = ("iterations=9", "evaluation.every=9", "evaluation.episodes=1", "rollout.steps=1")
    return brief("small_tasks.hill:Hill", *settings, *overrides, **{"x": 0.0} | kwargs)


def without_paths(result):
    return json.loads(json.dumps(result).replace(result["tune_dir"], ""))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return tune(hill(cliff=7), X, tmp_path_factory.mktemp("search"), trials=12)


def test_a_search_finds_the_top_and_confirms_it(searched):
    own, *others = searched["trials"]
    assert (own["settings"], own["status"]) == ({"env.kwargs.x": 0.0}, "finished")
    assert {trial["status"] for trial in others} == {"finished", "stopped", "failed"}
    for trial in others:
        assert (trial["status"] == "failed") == (trial["settings"]["env.kwargs.x"] > 7)
        assert (trial["iteration"] in (1, 3)) == (trial["status"] == "stopped")

    best = searched["best"]
    x = best["settings"]["env.kwargs.x"]
    assert x == pytest.approx(3, abs=1)
    confirmed = searched["confirmed"]
    assert confirmed["result"] == "better"
    assert confirmed["difference_interval"] == pytest.approx([9 - (x - 3) ** 2] * 2, abs=1e-4)
    runs = confirmed["winner"]["runs"]
    assert [run["seed"] for run in runs] == [3, 4, 5, 6, 7]
    assert best["score"] == pytest.approx(np.mean([run["score"] for run in runs]))
    assert best["score"] != searched["trials"][best["trial"]]["score"]
    best_run = History.of(best["run_dir"]).summary()
    assert best_run["eval_return"] == pytest.approx(max(run["score"] for run in runs))
    assert load_config(best["config"]) == hill(cliff=7, x=x)


def test_the_report_and_the_text_give_the_confirmed_result(searched, tmp_path):
    write_search_report(searched, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    text = search_text(searched | {"report": "report.html"})
    for shown in (page, " ".join(text.split())):
        assert f"is better than your own settings: return {searched['best']['score']:.5g}" in shown
    assert page.count("<img") == 2
    on_a_log_scale = searched | {"space": {"env.kwargs.x": "log(0.1, 10)"}}
    assert b"mathdefault" not in scores_by_setting(on_a_log_scale)


def test_neither_the_order_of_ending_nor_kills_nor_extending_change_a_search(
    searched, tmp_path, monkeypatch
):
    class Kill(BaseException):
        pass

    def dying(method, count):
        calls = iter(range(1000))

        def call_then_die(*arguments):
            result = method(*arguments)
            if next(calls) == count:
                raise Kill
            return result

        return call_then_die

    class FirstIsSlowest(SearchHost):
        def train_trial(self, trial, member, stopping):
            time.sleep(0.1 * (-trial.number % 4))
            super().train_trial(trial, member, stopping)

    for name, count in (("note_rung", 2), ("passes", 3), ("begin", 6), ("end", 1)):
        with monkeypatch.context() as patch, pytest.raises(Kill):
            patch.setattr(Search, name, dying(getattr(Search, name), count))
            tune(hill(cliff=7), X, tmp_path, trials=10)
    result = tune(hill(cliff=7), X, tmp_path, trials=12, parallel=4, host=FirstIsSlowest)
    assert without_paths(result) == without_paths(searched)


def test_a_finished_search_trains_nothing_and_refuses_other_settings(searched, tmp_path):
    folder = shutil.copytree(searched["tune_dir"], tmp_path / "moved")
    before = files_in(folder)
    assert without_paths(tune(hill(cliff=7), X, folder, trials=12)) == without_paths(searched)
    for config, space, message in [
        (hill(cliff=8), X, "env.kwargs.cliff was 7, now 8"),
        (hill("iterations=10", cliff=7), X, "iterations was 9, now 10"),
        (hill("evaluation.best_by=info.distance", cliff=7), X, "evaluation.best_by was"),
        (hill(cliff=7), {"env.kwargs.x": [1]}, "the range of env.kwargs.x was"),
    ]:
        with pytest.raises(InputError, match=f"holds another search: {message}"):
            tune(config, space, folder)
    changed = {path.name for path, content in files_in(folder).items() if before[path] != content}
    assert changed <= {".lock"}


@pytest.mark.slow
def test_a_stopped_trial_is_a_prefix_of_the_full_run(tmp_path):
    config = small("iterations=9", "algorithm.learning_rate=0.02", "algorithm.epochs=4")
    space = {"algorithm.learning_rate": "log(1e-8, 1e-7)"}
    stopped = tune(config, space, tmp_path / "search", trials=2)["trials"][1]
    assert stopped["status"] == "stopped"
    run = History.of(stopped["run_dir"])
    prefix = train_to(stopped["iteration"], run.config, tmp_path / "full")
    assert run.summary()["weights_digest"] == prefix["weights_digest"]
    full = train(run.config, tmp_path / "full")
    assert train(run.config, stopped["run_dir"])["weights_digest"] == full["weights_digest"]


@pytest.mark.slow
def test_a_search_ranks_by_the_users_metric_and_ends_when_all_values_are_tried(tmp_path):
    config = hill("evaluation.best_by=info.distance", "evaluation.lower_is_better=true")
    result = tune(config, {"env.kwargs.x": [0.0, 2.0, 7.0]}, tmp_path)
    assert (len(result["trials"]), result["best"]["settings"]) == (3, {"env.kwargs.x": 2.0})
    assert result["confirmed"]["difference_interval"] == [-2, -2]
    assert result["confirmed"]["result"] == "better"


@pytest.mark.slow
def test_time_ends_the_trials_and_a_setting_without_effect_changes_nothing(tmp_path):
    space = {"env.kwargs.unused": "linear(0, 1)"}
    result = tune(hill(), space, tmp_path, minutes=0.001)
    assert (len(result["trials"]), result["why_fewer_trials"]) == (2, "its time was used up")
    assert (result["confirmed"]["result"], result["best"]["trial"]) == ("unclear", 0)
    assert load_config(result["best"]["config"]) == hill()
    assert len(tune(hill(), space, tmp_path, trials=3, minutes=60)["trials"]) == 3


@pytest.mark.slow
def test_failures_that_are_all_alike_stop_the_search_until_their_cause_is_fixed(
    tmp_path, monkeypatch
):
    def refusing(self, action):
        raise ValueError(f"no licence for {self.x}")

    with monkeypatch.context() as patch:
        patch.setattr(hill_module.Hill, "step", refusing)
        with pytest.raises(RunError, match=r"first 4 trials failed in the same way.*no licence"):
            tune(hill(), X, tmp_path)
    assert tune(hill(), X, tmp_path, trials=2)["trials"][0]["status"] == "finished"


def test_a_full_disk_is_not_held_against_a_trial(tmp_path):
    class Full(SearchHost):
        def train_trial(self, trial, member, stopping):
            raise DiskFullError("no room")

    with pytest.raises(DiskFullError):
        tune(hill(), X, tmp_path, host=Full)
    assert json.loads((tmp_path / "search.json").read_text())["trials"][0]["status"] == "running"


@pytest.mark.parametrize("name", ["best.yaml", "report.html", "search.json"])
def test_a_file_of_the_users_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}.*another --tune-dir"):
        tune(hill(), X, tmp_path)
    assert files_in(tmp_path) == {tmp_path / name: b"mine"}


def test_the_search_and_the_confirmation_see_different_problems(tmp_path):
    problems = tmp_path / "problems.jsonl"
    problems.write_text("".join(json.dumps({"id": n, "bonus": n}) + "\n" for n in range(40)))
    config = hill(f"env.problems={problems}", f"evaluation.problems={problems}", x=3.0, noise=0)
    train(config, tmp_path / "run")
    run = History.of(tmp_path / "run")
    halves = [final_scores(run, purpose).values / 3 for purpose in ("search", "confirmation")]
    assert sorted(np.concatenate(halves)) == list(range(40))
    assert min(map(len, halves)) > 10


def test_edited_code_makes_another_search(tmp_path, monkeypatch):
    module = tmp_path / "my_hill.py"
    module.write_text(Path(hill_module.__file__).read_text())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", str(tmp_path))
    config = hill("env.id=my_hill:Hill", "iterations=1")
    first = tune(config, {"env.kwargs.x": [0.0]}, None)
    module.write_text(module.read_text().replace("- 3", "- 4"))
    with pytest.raises(InputError, match=r"my_hill\.py changed since it began"):
        tune(config, {"env.kwargs.x": [0.0]}, first["tune_dir"])
    assert tune(config, {"env.kwargs.x": [0.0]}, None)["tune_dir"] == f"{first['tune_dir']}-2"


def test_a_stored_search_goes_on_with_its_own_trials(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "search")
    stored = json.loads((folder / "search.json").read_text())["trials"]
    trials = tune(hill(), X, folder, trials=4)["trials"]
    assert [(trial["settings"], trial["score"]) for trial in trials[:3]] == [
        (trial["values"], trial["score"]) for trial in stored
    ]
