"""What a release stored opens in every later one. Never regenerate a sample: add one."""

import functools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from below_flow import evaluate, retrain, train
from stores.objects import upload

from rllib_lite import load_config, load_policy, migrations
from rllib_lite.config.loading import stored_config
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.estimates.results import read_returns
from rllib_lite.jobs.champions import Job
from rllib_lite.pipeline.checks.defaults import with_stored_defaults
from rllib_lite.storage.history import History
from rllib_lite.storage.s3 import lease

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
CHANGELOG = (SAMPLES.parents[1] / "CHANGELOG.md").read_text()
RELEASE = SAMPLES / "79646fb"
UNFINISHED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(params=EXPECTED)
def sample(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / "run"), EXPECTED[request.param]


def test_every_file_opens(sample):
    run_dir, expected = sample
    summary = History.of(run_dir).summary()
    assert (summary["status"], summary["weights_digest"]) == ("finished", expected["digest"])
    batches = [Batch.read(path) for path in run_dir.glob("rollouts/*")]
    assert sum(batch.num_steps for batch in batches) == summary["env_steps"] == expected["steps"]
    assert all(len(pq.read_table(path)) for path in run_dir.rglob("*.parquet"))
    policy = load_policy(run_dir)
    obs = policy.tree.unflatten([leaf.empty() + 0.5 for leaf in policy.tree.leaves])
    action = policy.act(obs, action_mask=expected.get("mask"))
    np.testing.assert_allclose(action, expected["action"], atol=1e-5)


def test_a_stored_run_is_evaluated_and_goes_on(sample):
    run_dir, expected = sample
    assert evaluate(run_dir, episodes=2)["mean_return"] == pytest.approx(expected["return"], 1e-4)
    first = (run_dir / "metrics.jsonl").read_text()
    assert train(load_config(run_dir / "config.yaml", "iterations=3"), run_dir)["iteration"] == 3
    assert (run_dir / "metrics.jsonl").read_text().startswith(first)


def act(policy):
    return policy.act(policy.tree.unflatten([leaf.empty() + 1 for leaf in policy.tree.leaves]))


@pytest.mark.parametrize("expected", UNFINISHED.values(), ids=list(UNFINISHED))
def test_a_released_run_continues_under_its_command_in_its_folder(tmp_path, monkeypatch, expected):
    """Each was stopped after storing its third batch."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "project"))
    folder = Path(expected["folder"]).absolute()
    shown = History.of(folder).summary()
    assert shown == expected["shown"] | {
        "pinned": shown["pinned"],
        "status": "interrupted",
        "run_dir": str(folder),
        "eval_info": {},
        "failed_episodes": 0,
        "held_out_loss": None,
        "estimate": None,
        "columns": {},
        "compared_with": {},
        "compared_by": "return",
        "diagnosis": [],
    }
    np.testing.assert_allclose(act(load_policy(folder)), expected["action"], atol=1e-5)

    summary = train(load_config(*expected["command"].split()))

    assert (summary["run_dir"], summary["status"]) == (str(folder), "finished")
    assert summary["iteration"] == summary["iterations"] > shown["iteration"]
    assert summary["weights_digest"] != shown["weights_digest"]


def test_a_released_run_that_is_finished_is_left_as_it_is(sample):
    run_dir, expected = sample
    journal = (run_dir / "journal.jsonl").read_bytes()
    try:
        summary = train(load_config(run_dir / "config.yaml"), run_dir)
    except InputError as refusal:  # Some know the digest that a test's module had then.
        assert re.search(r"(toy_envs|simulators)\.py changed since", str(refusal))
    else:
        assert summary["weights_digest"] == expected["digest"]
    assert (run_dir / "journal.jsonl").read_bytes() == journal


@pytest.mark.parametrize("release", ["79646fb", "792ecfe"])
def test_the_released_surface_is_all_there(release):
    now = surface_now()
    for name, before in json.loads((SAMPLES / release / "surface.json").read_text()).items():
        setting = re.match(r"setting (\S+) = ", name)
        if name not in now and setting and f"`{setting[1]}`" in CHANGELOG:  # A new default.
            assert any(other.startswith(setting[0]) for other in now), name
            continue
        if name not in now and f"`{name}`" in CHANGELOG:  # Removed, with its upgrade step.
            continue
        if name not in now and name.endswith("= PydanticUndefined"):  # It was required.
            name = name.replace("PydanticUndefined", "None")
        assert name in now
        added = {parameter[0]: parameter for parameter in now[name]}
        for position, was in enumerate(before):
            stands = added.pop(was[0])
            assert was in (stands, [*stands[:2], None]), name  # It may have become optional.
            assert was[1] == "KEYWORD_ONLY" or now[name][position] == stands, name
        for _, kind, default in added.values():  # What has been added must be optional.
            assert default is not None or kind == "VAR_POSITIONAL", name


@functools.cache
def surface_now():
    return json.loads(subprocess.check_output([sys.executable, "-m", "surface"]))


def test_a_new_run_starts_from_a_model_whose_members_were_deterministic(tmp_path):
    config = load_config(SAMPLES / "v1/dyna/config.yaml").model_dump(mode="json")
    del config["dynamics"]["stochastic"]
    summary = train(load_config(config), tmp_path / "run", SAMPLES / "v1/dyna")
    assert summary["status"] == "finished"
    assert History.of(tmp_path / "run").config.dynamics.stochastic


def test_a_stored_job_is_rolled_back_and_ticks_on(tmp_path):
    job = Job.of(shutil.copytree(SAMPLES / "job-v1", tmp_path / "job", symlinks=True))
    assert [entry.event for entry in job.read().history] == ["promoted", "promoted"]
    assert load_policy(job.root / "champion").act(0) == 1
    job.roll_back(None)
    assert load_policy(job.root / "champion").act(0) == 0
    assert retrain(load_config(job.champion(2) / "config.yaml"), job.root)["tick"] == 3


def test_a_stored_job_keeps_the_figure_that_it_was_judged_by():
    (entry,) = Job.of(SAMPLES / "job-v2").read().history
    assert (entry.verdict.figure, entry.verdict.lower_is_better) == ("info.cost.fuel", True)
    assert "gear" in load_policy(SAMPLES / "job-v2/champion").act({"speed": [0]})


def test_a_stored_job_with_no_simulator_keeps_its_estimate_and_its_model(tmp_path):
    job = Job.of(shutil.copytree(SAMPLES / "job-v3", tmp_path / "job", symlinks=True))
    (entry,) = job.read().history
    assert (entry.verdict.against, entry.verdict.figure) == ("log", "estimated return")
    champion = History.of(job.root / "champion")
    returns = read_returns(champion.storage.fetch(champion.estimate.results))
    assert returns.mean() == pytest.approx(champion.summary()["estimate"]["return"])
    assert returns.mean() == pytest.approx(10.892, abs=1e-3)
    estimate = evaluate(job.root / "champion")["estimate"]  # Played anew, in the stored model.
    assert (estimate["return"], estimate["result"]) == (pytest.approx(10.9, abs=0.1), "better")


def test_a_stored_language_run_opens_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "language-v1", tmp_path / "project"))
    batch = Batch.read(Path("run/rollouts/000002.arrow"))
    assert all("Pick a door." in text for text in batch.text["transcript"])
    assert 0 < batch.steps["loss_mask"].sum() < batch.num_steps
    stored = History.of("run").summary()
    assert evaluate("run", episodes=2)["mean_return"] == pytest.approx(stored["eval_return"])
    assert train(load_config("run/config.yaml", "iterations=3"), "run")["iteration"] == 3


def test_a_stored_warm_up_and_a_run_with_chat_data_and_tools_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(project := shutil.copytree(SAMPLES / "language-v2", tmp_path / "project"))
    shutil.copytree(SAMPLES / "language-v1/model", project / "model")
    assert History.of("run").points("eval_return") == [(0, 0), (891, 0)]
    assert evaluate("run", episodes=2)["info"]["info.length"] == 23.5
    for name in ("warm-up", "run"):
        assert train(load_config(f"{name}/config.yaml", "iterations=3"), name)["iteration"] == 3
    assert "Be brief." in Batch.read(Path("run/rollouts/000003.arrow")).text["transcript"][0]


@pytest.mark.parametrize(
    ("name", "policy", "steps", "score"),
    [("self-play", None, 21, 0.4), ("team", "listener", 56, -92.8132)],
)
def test_a_stored_run_of_several_agents_goes_on_in_mid_episode(
    tmp_path, name, policy, steps, score
):
    run_dir = shutil.copytree(SAMPLES / "agents-v1" / name, tmp_path / "run")
    assert sum(Batch.read(path).num_steps for path in run_dir.glob("rollouts/*")) == steps
    assert load_policy(run_dir, policy).action_space.n in (5, 9)
    assert evaluate(run_dir, episodes=5)["mean_return"] == pytest.approx(score, 1e-4)
    assert train(load_config(run_dir / "config.yaml", "iterations=3"), run_dir)["iteration"] == 3
    assert History.of(run_dir).metrics()[-1]["restarted_episodes"] == 0


def test_a_run_as_its_owner_left_it_in_a_bucket_goes_on_in_either(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    sample, ends = SAMPLES / "bucket-v2", set()
    for run_dir in (upload(sample, bucket), shutil.copytree(sample, tmp_path / "run")):
        assert History.of(run_dir).summary()["weights_digest"].startswith("4e6c0670ecef333a")
        summary = train(load_config(sample / "config.yaml"), run_dir)
        ends.add((summary["env_steps"], summary["weights_digest"]))
    assert [steps for steps, _ in ends] == [288]


def test_a_base_model_that_has_moved_is_asked_for_and_found(tmp_path, monkeypatch):
    project = shutil.copytree(SAMPLES / "language-v1", tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is gone; put it back, or work in the folder that now"):
        load_policy(project / "run")
    monkeypatch.chdir(project)
    assert load_policy("run").config.model == str(project / "model")


def test_a_stored_offline_run_goes_on_with_its_own_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "offline-v2", tmp_path / "run"))
    before = History.of(".").summary()["held_out_loss"]
    assert sum(Batch.read(path).num_steps for path in Path("offline").iterdir()) == 32
    after = train(load_config("config.yaml", "iterations=3"), ".")
    assert (after["iteration"], after["held_out_loss"]) == (3, pytest.approx(before, abs=0.05))


@pytest.mark.parametrize(("envs", "is_unset"), [(4, True), (8, False)])
def test_environments_that_followed_the_collectors_count_as_unset(envs, is_unset):
    config = {"env": {"id": "Pendulum-v1"}, "algorithm": {"type": "sac"}}
    config["rollout"] = {"workers": 4, "envs": envs}
    (entry,) = migrations.current_entries([{"kind": "run", "version": 2, "config": config}])
    assert ("rollout.envs" in entry["unset"]) == is_unset
    stored = stored_config(config | {"version": 1}).model_dump(mode="json")
    continued = with_stored_defaults(load_config("pendulum-sac"), stored, entry["unset"])
    assert (continued.rollout.workers, continued.rollout.envs == envs) == (4, is_unset)
