"""A project as the release 792ecfe left it, with format 2 of its runs and jobs."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from below_flow import evaluate, retrain, train
from runs import cli, files_in

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError
from rllib_lite.jobs.champions import Job
from rllib_lite.jobs.outputs import is_our_output
from rllib_lite.jobs.sweeps import members_of
from rllib_lite.migrations import current_config
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History

RELEASE = Path(__file__).parents[1] / "samples/792ecfe"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
AS_SECRETS = ("env.kwargs.api_key=${secret:ENV_KEY}", "model.kwargs.password=${secret:MODEL_KEY}")
SHORT_PENDULUM = (
    "iterations=2 rollout.envs=2 rollout.steps=8 model.hidden=[4] rollout.workers=0 "
    "learner.workers=0 evaluation.every=null evaluation.final_episodes=2"
)
OLD_KEY = b"sample-key-of-the"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "released", symlinks=True))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("ENV_KEY", "a-new-key")
    monkeypatch.setenv("MODEL_KEY", "another-new-key")
    yield
    sys.modules.pop("shop", None)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_shows_and_acts_as_it_did(name):
    expected = EXPECTED[name]
    summary = History.of(expected["folder"]).summary()
    for key in expected["shown"].keys() - {"status", "reason"}:
        assert summary[key] == expected["shown"][key], key
    action = load_policy(expected["folder"]).act(np.float32([40, 70]))
    np.testing.assert_allclose(action, expected["action"], atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn", "iql"])
def test_an_unchanged_command_continues_its_run(name):
    folder = Path(EXPECTED[name]["folder"]).absolute()
    before = History.of(folder).config
    summary = train(load_config(EXPECTED[name]["command"]))
    assert (summary["run_dir"], summary["iteration"]) == (str(folder), 4)
    assert History.of(folder).config == before


def test_the_ends_that_a_run_still_has_are_pinned():
    train(load_config(*EXPECTED["extended"]["command"].split(), "iterations=9"), "runs/extended")
    pins = History.of("runs/extended").summary()["pinned"]
    assert [pin["iteration"] for pin in pins if "finished here" in pin["reasons"]] == [2, 4, 9]


def test_a_run_learns_what_its_named_files_hold(caplog):
    first = train(load_config("prices.yaml"))
    assert first["run_dir"].endswith(EXPECTED["prices"]["folder"])
    assert "no record of what prices.txt held" in caplog.text
    Path("prices.txt").write_text("3")
    assert train(load_config("prices.yaml"))["run_dir"] != first["run_dir"]


def test_a_stored_key_is_masked_and_can_be_replaced_by_a_secret():
    folder = Path(EXPECTED["key"]["folder"])
    assert "the server refused ***" in cli("show", folder).stdout
    assert evaluate(folder, 2)["iteration"] == 2
    write_report([folder, Path("runs/extended")], Path("report.html"))
    assert OLD_KEY not in Path("report.html").read_bytes()
    with pytest.raises(InputError, match="looks like a credential"):
        load_config(folder / "config.yaml")

    config = load_config("key.yaml", *AS_SECRETS)
    train(config, "runs/next", folder)
    assert not [path for path, content in files_in("runs/next").items() if OLD_KEY in content]
    assert train(config, "runs/next", folder)["status"] == "finished"

    assert train(config)["run_dir"] == str(folder.absolute())
    for name in ("config.yaml", "checkpoints/000004/state.safetensors"):
        assert OLD_KEY not in (folder / name).read_bytes()


def test_a_killed_tick_with_a_stored_key_is_finished():
    retrain(load_config("key.yaml", *AS_SECRETS), "runs/killed")
    assert [entry.event for entry in Job.of("runs/killed").read().history][:1] == ["promoted"]
    assert OLD_KEY not in Path("runs/killed/history.json").read_bytes()
    assert OLD_KEY not in b"".join(files_in("runs/killed/champions").values())
    assert load_policy("runs/killed/champions/000001", checkpoint="first").act([1, 2]) in (0, 1, 2)


def test_a_champion_no_longer_calls_its_last_checkpoint_the_best_and_the_job_ticks_on():
    with pytest.raises(InputError, match="holds no checkpoint that a periodic evaluation found"):
        load_policy("runs/nightly/champion", best=True)
    config = load_config(*EXPECTED["champion"]["command"].split())
    assert retrain(config, "runs/nightly", skip_unchanged=True)["event"] == "skipped"
    tick = retrain(config, "runs/nightly")
    assert tick["tick"] == 2
    champion = History.of("runs/nightly/champions/000001")
    assert History.of(tick["run"]).config.model == champion.config.model


def test_a_sweep_finds_its_members_and_its_report():
    config = load_config("ppo.yaml", "iterations=1")
    (member,) = members_of(config, {"algorithm.epochs": [1]}, [0], Path("runs/ppo-sweep"))
    assert member.is_done
    assert is_our_output(Path("runs/ppo-sweep/report.html"))


def test_a_stored_config_keeps_a_cluster_without_a_token_and_a_new_cluster_gets_one():
    stored = {"version": 1, "env": {"id": "CartPole-v1"}, "cluster": {"kuberay": {"image": "a"}}}
    assert current_config(stored)["cluster"]["kuberay"] == {"image": "a", "token_auth": False}
    config = load_config("runs/extended/config.yaml", "cluster.kuberay.image=a")
    assert config.cluster.kuberay.token_auth


def test_a_language_run_goes_on_with_the_defaults_that_it_began_with():
    shutil.copytree(RELEASE.parent / "language-v1/model", "model")
    (folder,) = Path("runs").glob("language-*")
    summary = train(load_config("language.yaml"))
    assert (summary["run_dir"], summary["iteration"]) == (str(folder.absolute()), 2)
    config = History.of(folder).config
    assert (config.algorithm.estimator, config.algorithm.gamma) == ("gae", 0.99)
    assert (config.language.max_new_tokens, config.language.unreadable_penalty) == (64, 0.1)
    assert (config.rollout.envs, config.evaluation.holdout) == (8, None)


def test_a_run_of_a_recipe_that_has_changed_goes_on_with_the_old_recipe():
    (folder,) = Path("runs").glob("pendulum-ppo-*")
    config = load_config("pendulum-ppo", *SHORT_PENDULUM.split())
    assert config.algorithm.gamma == 0.98
    summary = train(config)
    assert (summary["run_dir"], summary["iteration"]) == (str(folder.absolute()), 2)
    assert History.of(folder).config.algorithm.gamma == 0.97
