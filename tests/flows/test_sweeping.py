"""The sweep flow, one member at a time, and its report."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from runs import cli, small

from rllib_lite.errors import InputError
from rllib_lite.flows import sweep
from rllib_lite.jobs.sweeps import members_of, parse_grid
from rllib_lite.reports import wording
from rllib_lite.reports.comparing import bootstrap_interval, find_runs, gather, leads
from rllib_lite.reports.labels import labels_of

CONFIG = small(
    "iterations=2", "evaluation.every=null", "env.id=toy_envs:Counter", recipe="cartpole-grpo"
)


def test_a_sweep_goes_past_a_failure_and_redoes_nothing(tmp_path, prefect):
    grid = {"env.kwargs": [{"reward": 1}, {"<b>": 1}]}
    state = sweep(CONFIG, grid, [0, 1], tmp_path, return_state=True)
    first = state.result()
    assert [member["status"] for member in first["members"]] == ["finished", "failed"] * 2
    assert "cannot be made with env.kwargs" in first["members"][1]["reason"]
    with get_client(sync_client=True) as client:
        children = FlowRunFilter(parent_flow_run_id={"any_": [state.state_details.flow_run_id]})
        names = {run.name for run in client.read_flow_runs(flow_run_filter=children)}
    assert names >= {f'kwargs={{"reward": 1}} seed={seed}' for seed in (0, 1)}
    journals = {path: path.read_bytes() for path in tmp_path.glob("*/journal.jsonl")}

    second = sweep(CONFIG, {"env.kwargs.reward": [1, 2]}, [0, 1], tmp_path)

    assert second["failed"] == 0
    assert len(journals) == 2
    assert all(path.read_bytes() == before for path, before in journals.items())
    settings, differing = gather(find_runs([tmp_path]))
    assert differing == ["env.kwargs.reward"]
    assert [(setting.score, len(setting.runs)) for setting in settings] == [(3, 2), (6, 2)]
    page = Path(second["report"]).read_text()
    assert "<td>1</td><td>2. env.kwargs.reward=2</td><td>6</td><td>6 to 6</td>" in page
    assert "The filter&#x27;s decisions" in page
    assert not re.search(r"<script|<link|(src|href)=\"(?!data:)", page)
    assert wording.winner(*second["winners"]) == (
        "Best on toy_envs:Counter: env.kwargs.reward=2, with return 6 (95% interval 6 to 6) over "
        "2 seeds. The environment differs between settings, which may be all that this shows. "
        "Its lead over each other setting is beyond noise."
    )

    third = sweep(CONFIG, {"env.kwargs.reward": [1, 2]}, [0, 1], tmp_path, return_state=True)
    assert third.message.startswith("Nothing was trained")

    shutil.copytree(second["members"][0]["run_dir"], tmp_path / "again")
    settings, _ = gather(find_runs([tmp_path]))
    assert [(len(setting.returns), len(setting.repeats)) for setting in settings] == [
        (2, 1),
        (2, 0),
    ]


@pytest.mark.slow
def test_sweeps_with_no_name_share_members_and_keep_their_reports(tmp_path, prefect, monkeypatch):
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", str(tmp_path))

    def report(*rewards):
        return Path(sweep(CONFIG, {"env.kwargs.reward": [*rewards]}, [0])["report"])

    first = report(1, 2)
    page = first.read_text()
    journals = {p: p.read_bytes() for p in tmp_path.rglob("journal*")}
    assert (first.name, report(2, 3).name, first.read_text()) == (
        "report.html",
        "report-2.html",
        page,
    )
    assert (report(3, 2).name, report(1, 2, 3).name) == ("report-2.html", "report.html")
    assert all(path.read_bytes() == before for path, before in journals.items())
    assert len([*tmp_path.rglob("journal*")]) == 3


def test_a_lead_counts_only_beyond_the_noise_of_the_seeds():
    # Differences 1, 2, 3 reach 2 - 4.303 / sqrt(3) = -0.48, and 2, 3, 4 reach 0.52.
    rival_scores = {0: 10, 1: 50, 2: 90}
    assert not leads({0: 11, 1: 52, 2: 93}, rival_scores)
    assert leads({0: 12, 1: 53, 2: 94}, rival_scores)
    assert not leads({0: 1000}, rival_scores)


def test_labels_tell_apart_settings_that_differ_in_much():
    def row(rate, model):
        same = {f"algorithm.a_long_name_{n}": rate for n in range(3)}
        return {"algorithm.learning_rate": rate, "language.model": f"/{model}/{'x' * 40}"} | same

    rows = [row("1", "a"), row("2", "a"), row("2", "b"), row("3", "c")]
    labels = labels_of(rows, ["mine", "mine", "mine", "other"])
    assert (len(set(labels)), labels[3]) == (4, "other")
    assert labels[0].startswith("mine learning_rate=1 model=")
    assert labels_of(rows[:2], ["mine"] * 2) == ["learning_rate=1", "learning_rate=2"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["algorithm.epochs=4"], "with a list"),
        (["algorithm.epochs=[]"], "one value or more"),
        (["algorithm.epochs=[1, 0]"], "algorithm.epochs is 0"),
        (["algorithm.epoch=[1]"], "Did you mean algorithm.epochs"),
        (["seed=[1, 2]"], "give the seeds on their own"),
        (["cluster.cpus=[1, 2]"], "share one cluster"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_runs(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        members_of(CONFIG, parse_grid(lines), [0], tmp_path)


def test_members_have_folders_of_their_own_inside_the_sweeps(tmp_path):
    grid = parse_grid(["iterations=[1, 2, 2]", "env.kwargs.x=['../a', '/a', 1e-7, 'null']"])
    members = members_of(CONFIG, grid, [0, 1], tmp_path)
    assert len({member.run_dir for member in members}) == len(members) == 16
    assert {member.run_dir.parent for member in members} == {tmp_path}
    assert {member.config.env.kwargs["x"] for member in members} == {"../a", "/a", 1e-7, "null"}


def test_the_bootstrap_sees_both_seeds_and_episodes():
    # Two seeds are drawn as 0 and 0 a quarter of the time, and likewise as 10 and 10.
    assert bootstrap_interval([np.zeros(5), np.full(5, 10.0)]) == (0, 10)
    # One seed: 1.96 standard errors of 1 / sqrt(10,000).
    episodes = np.tile([-1.0, 1.0], 5000)
    assert bootstrap_interval([episodes]) == pytest.approx((-0.0196, 0.0196), abs=0.002)


@pytest.mark.slow
def test_the_report_command(tmp_path):
    samples = Path(__file__).parents[1] / "samples/v1"
    assert cli("report", samples, "--out", tmp_path / "all.html").returncode == 0
    assert "<h2>What differs</h2>" in (tmp_path / "all.html").read_text()
    refused = cli("report", tmp_path / "nothing")
    assert (refused.returncode, "does not exist" in refused.stderr) == (2, True)
