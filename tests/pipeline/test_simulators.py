"""Nested actions, users' own figures, wrappers, and an environment for evaluation."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from below_flow import evaluate, retrain, train, train_to
from runs import metrics, small
from simulators import Car

from rllib_lite import load_policy
from rllib_lite.control.exporting import export_policy
from rllib_lite.data import Batch
from rllib_lite.errors import InputError
from rllib_lite.reports import wording
from rllib_lite.reports.html.comparison import write_report
from rllib_lite.storage.history import History

CAR = ("env.id=simulators:Car", "algorithm.learning_rate=0.03", "evaluation.final_episodes=8")
COUNTER = ("env.id=toy_envs:Counter", "iterations=2")
"""An episode's return is 3."""
OBS = {"speed": np.zeros(1, np.float32), "mission": "any"}


@pytest.fixture(scope="module")
def car(tmp_path_factory):
    train(small(*CAR, "iterations=16"), folder := tmp_path_factory.mktemp("car"))
    return folder


def test_nested_actions_are_learned_stored_and_exported(car):
    action = load_policy(car).act(OBS)
    assert Car.action_space.contains(action)
    assert (action["gear"], action["feet"][0]) == (2, pytest.approx([0.5], abs=0.15))
    stored = Batch.read(car / "rollouts/000001.arrow").steps["action"]
    assert (stored["gear"].dtype, stored["feet", "1"].shape) == (torch.int64, (96, 2))
    content, facts = export_policy(load_policy(car), ".pt2")
    outputs = torch.export.load(io.BytesIO(content)).module()(torch.zeros(1, 1))
    exported = {own["name"]: value[0] for own, value in zip(facts["outputs"], outputs, strict=True)}
    assert exported["action.gear"] == 2
    np.testing.assert_allclose(exported["action.feet.0"], action["feet"][0], atol=1e-6)


def test_act_takes_a_batch_in_either_form(car):
    policy = load_policy(car)
    for batch in ([OBS] * 3, {"speed": np.zeros((3, 1))}):
        actions = policy.act(batch)
        assert (actions["gear"].tolist(), actions["feet"][1].shape) == ([2, 2, 2], (3, 2))


def test_a_batch_of_recurrent_episodes_is_each_alone(tmp_path):
    train(small("model.memory=lstm", "iterations=1", recipe="pendulum-ppo"), tmp_path)
    both, alone = load_policy(tmp_path), load_policy(tmp_path)
    obs = np.random.default_rng(0).uniform(-1, 1, (2, 2, 3))
    both.act(obs[0])
    both.reset([False, True])
    found, fresh = both.act(obs[1]), alone.act(obs[1, 1])
    alone.reset()
    np.testing.assert_allclose(found, [[alone.act(one) for one in obs[:, 0]][1], fresh], atol=1e-6)
    with pytest.raises(InputError, match="remembers 2 episodes, and got 1"):
        both.act(obs[0, 0])


def test_text_is_left_out_with_a_notice(tmp_path, caplog):
    train_to(0, small(*CAR), tmp_path)
    assert "does not see obs.mission (Text)" in caplog.text


def test_their_figures_reach_metrics_evaluations_and_reports(car, tmp_path):
    rows, line = Batch.read(car / "rollouts/000002.arrow").rows, metrics(car)[1]
    assert line["info.cost.fuel"] == pytest.approx(rows["info", "cost.fuel"].mean().item())
    assert (line["info.odd"], "eval_info.cost.fuel" in line) == (7, True)
    result = evaluate(car, 60)
    assert result["info"] == {"info.cost.fuel": 3, "info.odd": 7}
    table = pq.read_table(result["results"]).to_pydict()
    assert table["info.odd"] == [7 if seed % 2 else None for seed in table["seed"]]
    assert wording.run_lines(History.of(car).summary())["info"].startswith("info.cost.fuel 3")
    write_report([car], tmp_path / "report.html")
    assert "<td>info.cost.fuel</td><td>3</td>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_figure_chooses_the_best_checkpoint_and_the_champion(tmp_path):
    thrifty = ("evaluation.best_by=info.cost.fuel", "evaluation.lower_is_better=true")
    for seed in range(9):  # One whose first policy is not yet in the highest gear.
        slow = small(*CAR, *thrifty, "algorithm.learning_rate=1e-9", "iterations=2", f"seed={seed}")
        if (first := retrain(slow, job := tmp_path / f"{seed}")["verdict"])["candidate_return"] < 3:
            break
    tick = retrain(small(*CAR, *thrifty, "evaluation.every=1"), job)
    verdict = tick["verdict"]
    assert (tick["event"], verdict["candidate_return"]) == ("rejected", 3)
    assert verdict["lower_bound"] == first["candidate_return"] - 3
    assert wording.tick_lines(tick)["candidate"].startswith("info.cost.fuel 3")

    def best(*overrides):
        folder = tmp_path / f"best{len(overrides)}"
        train(
            small(
                *CAR,
                "evaluation.every=1",
                "evaluation.best_by=info.odd",
                "evaluation.episodes=9",
                *overrides,
            ),
            folder,
        )
        return History.of(folder).progress().bests[-1].score

    assert (best(), best(*thrifty) <= 3) == (7, True)
    with pytest.raises(InputError, match=r"needs info.fuel.*Did you mean info.cost.fuel"):
        train(small(*CAR, "evaluation.best_by=info.fuel"), tmp_path / "wrong")


@pytest.mark.parametrize(
    "wrappers",
    [
        "[{id: 'simulators:Scaled', kwargs: {by: 5}}, 'simulators:Scaled']",
        "[{'simulators:Scaled': {by: 9}}, {'gymnasium.wrappers:ClipReward': {max_reward: 5}}]",
    ],
)
def test_wrappers_apply_in_order(tmp_path, wrappers, caplog):
    assert train(small(*COUNTER, f"env.wrappers={wrappers}"), tmp_path)["eval_return"] == 15
    assert not caplog.text


def test_wrappers_apply_to_an_environment_with_a_vector_form(tmp_path):
    train(small("iterations=1", "env.wrappers={'simulators:Scaled': {by: 2}}"), tmp_path)
    assert Batch.read(tmp_path / "rollouts/000001.arrow").steps["reward"].unique().tolist() == [2]


@pytest.mark.parametrize("envs", [1, 4])
def test_evaluation_has_an_environment_of_its_own(tmp_path, envs):
    wrapped = "env.wrappers={'simulators:Scaled': {by: 2}}"
    own = "evaluation.env={wrappers: [], kwargs: {reward: 10}}"
    summary = train(small(*COUNTER, wrapped, own, "iterations=3", f"rollout.envs={envs}"), tmp_path)
    assert (summary["eval_return"], evaluate(tmp_path, 2)["mean_return"]) == (30, 30)
    assert [line["episode_return"] for line in metrics(tmp_path)] == [6, 6, 6]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.wrappers=gymnasium.wrappers.ClipReward", "such as gymnasium.wrappers:ClipReward"),
        ("env.wrappers=simulators:Scaledd", "Did you mean Scaled"),
        ("env.wrappers={'simulators:Scaled': {bye: 1}}", "(?s)Scaled cannot be made.*bye"),
        ("env.wrappers=builtins:id", "returned int; return a gymnasium.Env"),
        ("evaluation.env.id=Acrobot-v1", "(?s)observation_space is .* in training, but"),
        ("evaluation.env.id=Acrobt-v1", "evaluation.env.id is Acrobt-v1"),
        ("evaluation.best_by=cost", "such as info.cost"),
    ],
)
def test_a_bad_wrapper_or_override_is_refused(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        train(small(setting), tmp_path)


@pytest.mark.parametrize(
    ("wrapper", "warning"),
    [
        ("gymnasium.wrappers:NormalizeObservation", "has a state of its own"),
        ("gymnasium.wrappers:NormalizeReward", "has a state of its own"),
        ("simulators:Curriculum", "keeps its episodes from one episode to the next"),
    ],
)
def test_a_wrapper_that_rules_out_an_exact_resume_is_named(tmp_path, caplog, wrapper, warning):
    train_to(
        0, small(f"env.wrappers=['simulators:Scaled', '{wrapper}', 'simulators:Scaled']"), tmp_path
    )
    assert [warning in line and wrapper in line for line in caplog.messages] == [True]


def test_a_figure_that_only_some_evaluations_have_fails_no_run(tmp_path, caplog):
    """The first episode's seed is even or odd by the run's seed."""
    settings = (*CAR, "iterations=2", "evaluation.episodes=1", "evaluation.best_by=info.odd")
    best = set()
    for seed in range(4):
        train(small(*settings, f"seed={seed}"), tmp_path / f"{seed}")
        bests = History.of(tmp_path / f"{seed}").progress().bests
        best.add(bests[-1].score if bests else None)
    assert (best, "no episode of this evaluation has" in caplog.text) == ({None, 7}, True)
