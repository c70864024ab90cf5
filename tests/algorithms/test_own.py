"""A user's own algorithm, and all that it gets without writing it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from below_flow import evaluate, train, train_to
from builders import CUDA, collector_for, config_for, trainer_for
from runs import IN_PROCESS, metrics, small
from tiny_models import text_config

from rllib_lite import load_config, load_policy
from rllib_lite.errors import InputError, NonFiniteError, RunError
from rllib_lite.reports.html.comparison import write_report

EXAMPLES = Path(__file__).parents[2] / "examples"
A2C = "algorithm={type: a2c:A2C}"


@pytest.mark.slow
def test_the_example_is_short_and_learns(tmp_path):
    assert len((EXAMPLES / "a2c.py").read_text().splitlines()) < 80
    config = load_config(EXAMPLES / "a2c.yaml", *IN_PROCESS, "iterations=100")
    assert train(config, tmp_path)["eval_return"] > 100
    assert {"policy_loss", "value_loss", "entropy", "grad_norm"} < set(metrics(tmp_path)[-1])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_every_kind_of_state_is_resumed(tmp_path, device):
    config = small("algorithm={type: toy_algorithms:Hoarder}", f"learner.device={device}")
    whole = train(config, tmp_path / "whole")
    for iteration in range(6):
        train_to(iteration, config, tmp_path / "parts")
    assert train(config, tmp_path / "parts")["weights_digest"] == whole["weights_digest"]
    scales = [[line["scale"] for line in metrics(tmp_path / name)] for name in ("whole", "parts")]
    assert scales[0] == scales[1]
    assert len(set(scales[0])) == 6


def test_the_gradient_is_that_of_the_mean_loss():
    settings = (
        A2C,
        "algorithm.gamma=0",
        "algorithm.max_grad_norm=99",
        "learner.micro_batch_size=3",
    )
    config = config_for("toy_envs:Counter", "rollout.envs=1", "rollout.steps=4", *settings)
    collector = collector_for(config)
    policy, batch = collector.player.policy, collector.collect(1, 0)
    torch.nn.init.zeros_(policy.model.critic[-1].weight)
    batch.steps["reward"] = torch.tensor([0.0, 1.0, 1.0, 2.0])
    assert trainer_for(config, policy).update(batch, 1)["value_loss"] == 6 / 4
    # The derivative of 0.5 * mean((value - reward) ** 2) by the critic's last bias.
    assert policy.model.critic[-1].bias.grad.item() == -1


@pytest.mark.parametrize("more", ["model.memory=gru", "env.id=Pendulum-v1", "dynamics.rollouts=4"])
def test_it_works_with_memory_boxes_and_dyna(tmp_path, more):
    train(small(A2C, more, "iterations=2"), tmp_path)
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path))


def test_it_trains_a_language_model(tmp_path, tiny):
    settings = (*IN_PROCESS, A2C, "iterations=1", "evaluation.final_episodes=1")
    train(text_config(tiny(), *settings, "language.kl_coef=0.1"), tmp_path)
    (line,) = metrics(tmp_path)
    assert line["grad_norm"] > 0
    assert (line["log_prob_gap"], line["reference_kl"]) == pytest.approx((0, 0), abs=1e-4)


def test_its_run_is_read_without_its_code(tmp_path, monkeypatch):
    summary = train(small(A2C, "algorithm.gamma=0.5"), tmp_path / "run")
    monkeypatch.setitem(sys.modules, "a2c", None)
    assert load_policy(tmp_path / "run").act([0, 0, 0, 0]) in (0, 1)
    assert evaluate(tmp_path / "run", 3)["mean_return"] == summary["eval_return"]
    assert write_report([tmp_path / "run"], tmp_path / "report.html")["runs"] == 1


def test_its_settings_are_stored_and_cannot_change(tmp_path):
    train(config := small(A2C, "algorithm.gamma=0.5", "iterations=1"), tmp_path)
    assert load_config(tmp_path / "config.yaml") == config
    assert json.loads(config.model_dump_json())["algorithm"]["value_coef"] == 0.5
    with pytest.raises(InputError, match=r"algorithm\.gamma was 0\.5, now 0\.99"):
        train(small(A2C), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([A2C, "algorithm.gamma=2"], "algorithm.gamma is 2; give 1 or less"),
        ([A2C, "algorithm.gama=1"], "Did you mean algorithm.gamma?"),
        (["algorithm.type=a2c:A2C"], "algorithm.gae_lambda is a setting of ppo, not of a2c:A2C"),
        (["algorithm.type=PPO"], "give ppo, sac, dqn, bc, iql or module:Class. Did you mean ppo?"),
        (["algorithm.type=a2c:A3C"], "a2c has no A3C. Did you mean A2C?"),
        (["algorithm.type=a2c:gae"], "name a class with a method update"),
        (["algorithm={type: toy_algorithms:Wrong}"], "algorithm.how is missing"),
    ],
)
def test_its_settings_are_checked_like_ours(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config("cartpole-ppo", *overrides)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("generator", InputError, "attribute rng is a Generator, which cannot be saved"),
        ("late", InputError, "made net in an update"),
        ("mean", InputError, "one value for each of the 96 steps"),
        ("column", InputError, "the column gain is"),
        ("none", InputError, "update returned None"),
        ("vector", InputError, "metric x is"),
        ("taken", InputError, "metric steps, as the run itself does"),
        ("raises", RunError, r"(?s)toy_algorithms.py.*KeyError: 'missing'"),
        ("diverges", NonFiniteError, "NaN or infinity in policy.model.actor.0.bias"),
    ],
)
def test_a_broken_contract_is_named(tmp_path, how, kind, message):
    with pytest.raises(kind, match=message):
        train(small(f"algorithm={{type: toy_algorithms:Wrong, how: {how}}}"), tmp_path)
