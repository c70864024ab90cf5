"""The outcome of a run in few words, and the table that ranks runs."""

import json
import re
import threading
from pathlib import Path
from uuid import uuid4

import pytest
from below_flow import train as train_below_flow
from prefect import get_client
from prefect.states import Completed
from runs import brief

from rllib_lite.flows import retrain, train
from rllib_lite.hosting.housekeeping import rank_earlier_runs
from rllib_lite.hosting.pages import ranking
from rllib_lite.pipeline.loop import advance
from rllib_lite.pipeline.opening import open_run
from rllib_lite.pipeline.stages import directly
from rllib_lite.reports.comparing import ranks_of
from rllib_lite.reports.headlines import short_verdict
from rllib_lite.reports.ranking import entry_of, ranking_page
from rllib_lite.storage.history import History

SAMPLE = json.loads((Path(__file__).parents[1] / "samples/ranking-entry-v1.json").read_text())


def entry(name, score, **changes):
    identity = {"run_name": name, "run_dir": name, "flow_run_id": str(uuid4()), "summary_id": name}
    return SAMPLE | identity | {"score": score, "interval": None, "verdict": None} | changes


def rows(page):
    """The lines of text in each run's row, as a reader sees them."""
    text = re.sub(r"\[(.*?)\]\(\.\..*?\)", r"\1", page).replace("**", "").replace("\\", "")
    return [re.split(r" \| |<br>", line.strip("| ")) for line in text.splitlines() if "UTC" in line]


def names(page):
    return [f"{rank} {name}" for rank, name, *_ in rows(page)]


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ({}, None),
        ({"start": "better"}, "beats its start"),
        ({"start": "better", "random": "better"}, "beats random"),
        ({"start": "unclear", "random": "better"}, "unclear vs its start"),
        ({"start": "unclear", "random": "worse"}, "worse than random"),
        ({"start": "better", "random": "better", "baseline": "worse"}, "worse than baseline"),
        ({"start": "unclear", "baseline": "better"}, "beats baseline"),
    ],
)
def test_a_short_verdict_never_flatters(results, verdict):
    assert short_verdict({name: {"result": result} for name, result in results.items()}) == verdict


def test_equal_scores_share_a_rank():
    ranks = ranks_of([1, 0.1 + 0.2, 0.3, -5, 7])
    assert list(map(str, ranks)) == ["2", "3 (tie)", "3 (tie)", "5", "1"]


def test_an_entry_of_version_1_is_shown():
    run = ["Monday baseline", "cartpole-ppo", "2026-12-31 06:11 UTC"]
    result = ["223.01 (203 to 243)", "beats random", "use this policy"]
    assert rows(ranking_page([SAMPLE])) == [["1", *run, *result]]


def test_each_environment_is_ranked_apart_and_in_its_own_direction():
    cost = {"task": "Battery", "metric": "info.cost", "lower_is_better": True, "time": 0}
    page = ranking_page(
        [entry("a", 1), entry("c", 9, **cost), entry("b", 2), entry("d", 8, **cost)]
    )
    assert names(page) == ["1 b", "2 a", "1 d", "2 c"]
    assert r"the lowest info\.cost first" in page


def test_only_the_settings_that_differ_are_named():
    faster = SAMPLE["settings"] | {"algorithm.learning_rate": "0.5"}
    page = ranking_page([entry("a", 2, seed=0), entry("b", 1, seed=7, settings=faster)])
    rate = SAMPLE["settings"]["algorithm.learning_rate"]
    labels = [cells[2] for cells in rows(page)]
    assert labels == [f"learning_rate={rate} seed=0", "learning_rate=0.5 seed=7"]


def test_a_long_table_has_the_best_runs_and_the_latest():
    page = ranking_page([entry(f"run{time}", -time, time=time) for time in range(100)])
    shown = [*range(50), *range(90, 100)]
    assert names(page) == [f"{time + 1} run{time}" for time in shown]


def test_a_folder_that_was_trained_anew_is_ranked_once():
    earlier = entry("old", 9, run_dir="same", time=1)
    assert names(ranking_page([entry("new", 1, run_dir="same", time=2), earlier])) == ["1 new"]


def test_a_run_is_ranked_by_its_best_by(tmp_path):
    config = brief("toy_envs:Counter", "evaluation.best_by=success", success=True)
    train_below_flow(config, tmp_path)
    ranked = entry_of(History.of(tmp_path), "flow run", "name", "summary")
    assert (ranked["metric"], ranked["score"], ranked["interval"]) == ("success", 1, [1, 1])
    assert ranked.keys() == SAMPLE.keys()


def table_on_server(client):
    ranking.update_ranking(client)
    return ranking._ranking(client).data


def test_a_flow_run_is_in_the_ranking_until_it_is_deleted(tmp_path, prefect):
    state = train(brief("toy_envs:Counter", reward=1e6), tmp_path, return_state=True)
    flow_run_id = state.state_details.flow_run_id
    assert state.message.startswith("Final return 3e+06")
    with get_client(sync_client=True) as client:
        assert client.read_flow_run(flow_run_id).tags == ["return 3e+06", "unclear vs random"]
        assert str(flow_run_id) in ranking._ranking(client).data
        client.delete_flow_run(flow_run_id)
        assert ranking.shows_a_deleted_run(client)
        assert str(flow_run_id) not in table_on_server(client)
        assert not ranking.shows_a_deleted_run(client)


@pytest.mark.slow
def test_a_candidate_that_its_job_prunes_leaves_the_ranking(tmp_path, prefect):
    for _ in range(3):
        retrain(brief("toy_envs:Counter"), tmp_path, keep_runs=1)
    with get_client(sync_client=True) as client:
        ranked = {Path(entry["run_dir"]) for entry in ranking.stored_entries(client).values()}
    kept = set(tmp_path.glob("candidates/*"))
    assert {run_dir for run_dir in ranked if tmp_path in run_dir.parents} == kept
    assert len(kept) < 3


def test_serve_ranks_the_runs_of_an_earlier_release_once(tmp_path, prefect):
    with get_client(sync_client=True) as client:
        earlier = client.create_flow_run(train, name="earlier", state=Completed())
        client.update_flow_run_labels(earlier.id, {"rllib-lite.run-dir": str(tmp_path)})
        config = brief("toy_envs:Counter", reward=1e7)
        with open_run(config, tmp_path) as run, run.attempt(str(earlier.id)):
            while not run.is_over:
                advance(run, directly)
        for _ in range(2):
            rank_earlier_runs(client, threading.Event())
        assert "1 earlier" in names(table_on_server(client))
        entries = ranking.stored_entries(client).values()
        assert [entry["run_name"] for entry in entries].count("earlier") == 1
        assert "return 3e+07" in client.read_flow_run(earlier.id).tags


def test_every_setting_that_differs_is_named_however_long_the_labels_are():
    def settings(rate, epochs):
        return {"from": json.dumps("long/" * 20 + rate), "rate": rate, "epochs": epochs}

    entries = [
        entry("a", 2, settings=settings("0.1", "4")),
        entry("b", 1, settings=settings("1", "8")),
    ]
    assert rows(ranking_page(entries))[0][2].endswith("rate=0.1 epochs=4")
