"""Which run a command means, and what is said when it is not quite the one that is stored."""

import json
import shutil
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import torch
from below_flow import evaluate, retrain, train, train_to
from pydantic import BaseModel
from runs import small

from rllib_lite import load_config, load_policy
from rllib_lite.config.kinds import Kind, kind_of
from rllib_lite.errors import InputError
from rllib_lite.jobs.sweeps import check_any_can_train, members_of
from rllib_lite.pipeline.checks.dry_run import dry_run
from rllib_lite.pipeline.folders import default_run_dir
from rllib_lite.pipeline.identity import computing_settings, identity_of
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History
from rllib_lite.storage.local import LocalStorage


def each_change(section, prefix="", is_operating=False):
    """Copies of `section` that differ in one field each."""
    for name, field in type(section).model_fields.items():
        value, own = getattr(section, name), is_operating or kind_of(field) == Kind.OPERATING
        if isinstance(value, BaseModel):
            changes = each_change(value, f"{prefix}{name}.", own)
        else:
            changes = [(prefix + name, own, another(value, field.annotation))]
        for key, operating, changed in changes:
            yield key, operating, section.model_copy(update={name: changed})


def another(value, annotation):
    if get_origin(annotation) is Literal:
        return next((one for one in get_args(annotation) if one != value), "other")
    match value:
        case bool():
            return not value
        case int() | float():
            return value + 1
        case tuple():
            return (*value, 1)
        case dict():
            return {"a": 1}
    return f"{value}x"


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_every_field_moves_the_identity_unless_it_is_operating():
    config = load_config("bandit-llm", "filter={}", "cluster.kuberay={image: a, volume_claim: b}")
    config = config.model_copy(update={"dynamics": load_config("pendulum-dyna").dynamics})
    operating = set()
    for key, is_operating, changed in each_change(config):
        assert (identity_of(changed, {}) == identity_of(config, {})) == is_operating, key
        assert (computing_settings(changed, {}) == computing_settings(config, {})) == is_operating
        operating |= {key} if is_operating else set()
    assert {"learner.threads", "storage.keep_rollouts", "evaluation.every"} < operating
    assert not {"language.model", "language.lora_rank", "evaluation.holdout"} & operating


def test_operating_settings_keep_the_folder_and_take_effect(tmp_path, monkeypatch, digest, caplog):
    monkeypatch.chdir(tmp_path)
    first = train_to(4, small("storage.keep_rollouts=1"))
    summary = train(small("evaluation.every=3"))
    assert (summary["run_dir"], summary["weights_digest"]) == (first["run_dir"], digest)
    assert not caplog.text  # Batches that were pruned are not missed.
    train(small("evaluation.final_episodes=7"))
    assert History.of(first["run_dir"]).final_evaluation.episodes == 7


def test_threads_are_kept_on_another_number_of_cores(tmp_path, monkeypatch, caplog):
    def on(cores, iteration, folder, *overrides):
        monkeypatch.setattr("rllib_lite.workers.hardware.usable_cores", lambda: cores)
        config = small(
            "env.id=toy_envs:Spot", "rollout.steps=64", "algorithm.minibatch_size=256", *overrides
        )
        return train_to(iteration, config, tmp_path / folder)["weights_digest"]

    undisturbed = on(2, 2, "whole")
    on(2, 1, "moved")
    assert on(1, 2, "moved") == undisturbed
    assert "keeps the 2 threads that it began with" in caplog.text
    assert "alters rounding" not in caplog.text
    on(1, 3, "moved", "learner.threads=1")
    assert "learner threads was 2, now 1. That alters rounding" in caplog.text


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with an environment of the user's own. Gives a function that edits it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/sim.py").write_text(
        "import gymnasium as gym, toy_envs\n"
        "def make():\n"
        "    from . import prices\n"
        "    env = toy_envs.Counter(reward=prices.REWARD)\n"
        "    env.action_space = gym.spaces.Discrete(prices.CHOICES)\n"
        "    return env\n"
    )

    def edit(reward=1, choices=2):
        Path("shop/prices.py").write_text(f"REWARD, CHOICES = {reward}, {choices}\n")
        shutil.rmtree("shop/__pycache__", ignore_errors=True)
        for name in ("shop", "shop.sim", "shop.prices"):
            sys.modules.pop(name, None)

    edit()
    yield edit
    edit()


SHOP = small("env.id=shop.sim:make", "iterations=2")


def test_an_unfinished_run_goes_on_with_edited_code_and_says_so(project, caplog):
    train_to(1, SHOP)
    project(reward=2)
    assert train(SHOP)["eval_return"] == 6
    assert "shop/prices.py changed after iteration 1" in caplog.text
    assert "sim.py" not in caplog.text


def test_edited_code_trains_a_new_run_and_leaves_the_finished_one(project, caplog):
    first = train(SHOP)
    project(reward=2)
    second = train(SHOP)
    assert (first["eval_return"], second["eval_return"]) == (3, 6)
    assert f"prices.py changed since {first['run_dir']} was trained" in caplog.text
    assert train(SHOP) == second
    assert History.of(first["run_dir"]).summary() == first
    assert evaluate(first["run_dir"], 2)["mean_return"] == 6
    assert "prices.py changed since the run was trained" in caplog.text
    project(reward=1)
    assert train(SHOP) == first


def test_a_finished_run_that_is_named_refuses_edited_code(project, tmp_path):
    train(SHOP, "mine")
    project(reward=2)
    before = contents(tmp_path / "mine")
    with pytest.raises(InputError, match=r"older code: .*prices.py changed.*another --run-dir"):
        train(SHOP, "mine")
    assert contents(tmp_path / "mine") == before
    assert train(load_config(SHOP, "iterations=3"), "mine")["eval_return"] == 6


def test_a_sweep_trains_its_members_anew_after_an_edit(project, tmp_path):
    def member():
        (only,) = members_of(SHOP, {}, [0], tmp_path / "sweep")
        return only

    train(SHOP, first := member().run_dir)
    assert member().is_done
    project(reward=2)
    assert not member().is_done
    assert train(SHOP, member().run_dir)["eval_return"] == 6
    assert member().is_done
    assert member().run_dir != first
    assert write_report([tmp_path / "sweep"], tmp_path / "report.html")["settings"] == 2


def test_other_starting_weights_make_a_new_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(small("iterations=1"), "base")
    config = small("iterations=1", "seed=1")
    first = train(config, None, "base")
    train(small("iterations=2"), "base")
    assert train(config, None, "base")["weights_digest"] != first["weights_digest"]
    with pytest.raises(InputError, match="base has other weights now"):
        train(config, first["run_dir"], "base")
    assert train(config, first["run_dir"], "base/checkpoints/000001") == first


def test_an_edit_is_a_change_for_skip_unchanged(project):
    def tick():
        return retrain(SHOP, Path("job"), skip_unchanged=True)["event"]

    assert [tick(), tick()] == ["promoted", "skipped"]
    project(reward=2)
    assert tick() == "rejected"


def test_changed_spaces_are_refused_naming_both(project):
    folder = train_to(1, SHOP)["run_dir"]
    project(choices=3)
    for attempt in (
        lambda: train(SHOP),
        lambda: evaluate(folder),
        lambda: train(SHOP, "b", folder),
    ):
        with pytest.raises(InputError, match=r"action_space .*Discrete\(2\).*Discrete\(3\)"):
            attempt()


def test_raising_iterations_says_how_the_schedules_jump(tmp_path, caplog):
    train(small("iterations=2", "algorithm.learning_rate=0.001"), tmp_path)
    train_to(2, small("iterations=20", "algorithm.learning_rate=0.001"), tmp_path)
    assert "algorithm.learning_rate from 0.0005 to 0.0009" in caplog.text


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(small(), folder := tmp_path_factory.mktemp("finished"))
    return folder


def test_from_refuses_weights_that_would_mean_something_else(tmp_path, finished):
    with pytest.raises(InputError, match=r'model.activation is "tanh" there and "relu" here'):
        train(small("model.activation=relu"), tmp_path / "new", finished)
    assert not (tmp_path / "new").exists()


def test_a_from_that_the_learner_refuses_does_not_stick(tmp_path):
    spot = ("env.id=toy_envs:Spot", "iterations=1")
    train(small(*spot), tmp_path / "old")
    with pytest.raises(InputError, match="do not fit this run"):
        train(small(*spot, "model.channels=[4]"), tmp_path / "new", tmp_path / "old")
    assert train(small(*spot, "model.channels=[4]"), tmp_path / "new")["status"] == "finished"


def test_a_moved_project_continues_its_run_from_another(tmp_path, monkeypatch, finished):
    shutil.copytree(finished, tmp_path / "here/runs/base")
    monkeypatch.chdir(tmp_path / "here")
    name = Path(train_to(2, small("seed=1"), None, "runs/base")["run_dir"]).name
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    assert default_run_dir(small("seed=1"), Path("runs/base")).name == name
    assert train_to(0, small("seed=1"), None, "runs/base")["iteration"] == 2
    train(small("seed=2", "iterations=1"), "runs/other")
    with pytest.raises(InputError, match="did not start from"):
        train(small("seed=1"), f"runs/{name}", "runs/other")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


DAMAGES = {
    "emptied": lambda lines: [],
    "first line lost": lambda lines: lines[1:],
    "cut in half": lambda lines: lines[: len(lines) // 2],
    "zeroed": lambda lines: ["\0" * len(line) for line in lines],
    "an iteration lost": lambda lines: [one for one in lines if '"iteration": 2, "pro' not in one],
    "a key altered": lambda lines: [one.replace('"checkpoint"', '"checkpoinu"') for one in lines],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_journal_costs_no_file(tmp_path, finished, damage):
    journal = shutil.copytree(finished, tmp_path / "run") / "journal.jsonl"
    journal.write_text("".join(DAMAGES[damage](journal.read_text().splitlines(True))))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"journal.jsonl is damaged") as refusal:
        train(small(), journal.parent)
    assert contents(tmp_path) == before
    state = str(refusal.value).partition("--from ")[2].partition(" ")[0]
    train_to(0, small(), tmp_path / "new", state)
    torch.testing.assert_close(
        *(load_policy(run).state_dict() for run in (finished, tmp_path / "new"))
    )


def test_evaluate_leaves_the_runs_own_evaluations_alone(tmp_path, finished):
    folder = shutil.copytree(finished, tmp_path / "run")
    before = contents(folder)
    assert Path(evaluate(folder, episodes=3)["results"]) not in before
    assert contents(folder).items() > before.items()


def test_a_read_only_run_is_evaluated(finished, monkeypatch, caplog, tmp_path):
    make_folder = LocalStorage._make_folder

    def read_only(self, folder, **options):  # Permissions would not stop root.
        if self.root == finished:
            raise OSError(30, "Read-only file system")
        make_folder(self, folder, **options)

    monkeypatch.setattr(LocalStorage, "_make_folder", read_only)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    result = evaluate(finished, episodes=3)
    assert result["mean_return"] == History.of(finished).summary()["eval_return"]
    assert Path(result["results"]).is_file()
    assert f"the results go to {tmp_path}" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "setting", "named"),
    [
        ("cartpole-ppo", "model.hidden=[1000000,1000000]", r"model.hidden is \[1000000, 1000000\]"),
        ("pendulum-sac", "algorithm.critic_hidden=[90000,90000,90000]", "critic_hidden is .90000"),
        (
            "pendulum-sac",
            "algorithm={type: sac, minibatch_size: 65536, critic_hidden: [5000000]}",
            "critic_hidden is",
        ),
        ("cartpole-ppo", "evaluation={final_episodes: 1e8, samples: 1000}", "samples is 1,000"),
        ("cartpole-ppo", "rollout.envs=1000000000", "rollout.envs is 1,000,000,000"),
        ("cartpole-ppo", "rollout.steps=10000000000", "rollout.steps is 10,000,000,000"),
        ("cartpole-ppo", "learner.workers=100000", "learner.workers is 100,000"),
        ("cartpole-ppo", "evaluation.final_episodes=1e12", "evaluation.final_episodes is"),
        ("cartpole-grpo", "rollout.groups=1e10", "rollout.groups is"),
        ("cartpole-novel-lstm", "model.memory_size=1000000", "model.memory_size is"),
        ("pendulum-dyna", "dynamics.members=1e9", "dynamics.members is"),
        ("pendulum-dyna", "dynamics.rollouts=1e11", "dynamics.rollouts is"),
    ],
)
def test_sizes_that_cannot_fit_are_refused(tmp_path, recipe, setting, named):
    with pytest.raises(InputError, match=named + r".*at least [\d,]+ GiB.*this machine has \d"):
        train(load_config(recipe, setting), tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "folder", "origin"),
    [
        (["seed=3"], "finished", None),
        ([], "other", None),
        ([], "other/notes.txt/run", None),
        ([], "s3://bucket/run", None),
        ([], "new", "nowhere"),
        ([], "new", "other/notes.txt"),
        (["model.activation=relu"], "new", "finished"),
        (["loggers=nowhere:log"], "new", None),
        (["env.problems=a.jsonl", "evaluation.holdout=0.5"], "new", None),
        (
            ["env.problems=a.jsonl", "env.id=rllib_lite.envs.order_execution:OrderExecution"],
            "new",
            None,
        ),
    ],
)
def test_a_dry_run_refuses_what_train_refuses(
    tmp_path, monkeypatch, finished, overrides, folder, origin
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "finished")
    Path("other").mkdir()
    Path("other/notes.txt").write_text("mine")
    Path("a.jsonl").write_text(json.dumps({"x": 1}))
    request, before = (small(*overrides), Path(folder), origin and Path(origin)), contents(tmp_path)
    with pytest.raises(InputError) as dry:
        dry_run(*request)
    assert contents(tmp_path) == before
    with pytest.raises(InputError) as real:
        train(*request)
    assert str(dry.value) == str(real.value)


def test_a_sweep_that_no_member_of_could_run_is_refused_once(tmp_path):
    grid = {"algorithm.epochs": [1, 2]}
    with pytest.raises(InputError, match="Did you mean CartPole-v1"):
        members_of(small("env.id=CartPol-v1"), grid, [0, 1], tmp_path)
    with pytest.raises(InputError, match=r"cannot be made with env.kwargs"):
        members = members_of(small("env.kwargs.a=1"), grid, [0, 1], tmp_path)
        check_any_can_train([member.config for member in members])
