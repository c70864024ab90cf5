"""Which path computes a run, and that no fast path ignores a user's code."""

import pytest
import torch
from below_flow import train
from builders import CUDA, collector_for, config_for, trainer_for
from runs import metrics, off_policy

from rllib_lite.algorithms.backend import Descent
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.cli.printing import plan_text
from rllib_lite.pipeline.checks.dry_run import dry_run


@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_a_subclass_runs_its_own_step(tmp_path, name):
    subclass = f"algorithm.type=toy_algorithms:Marked{name.upper()}"
    train(off_policy(name, subclass, "iterations=2"), tmp_path)
    assert metrics(tmp_path)[-1]["mark"] == 1


class NoLoss(ClippedLoss):
    def __call__(self, prediction, columns):
        terms = super().__call__(prediction, columns)
        return terms | {"loss": 0 * terms["loss"]}


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_subclass_of_the_clipped_loss_is_computed_as_it_is_written(device):
    config = config_for("CartPole-v1", "rollout.steps=8")
    collector = collector_for(config)
    batch = collector.collect(1, 0).to(device)
    trainer = trainer_for(config, collector.player.policy, device)
    assert trainer.backend.method != "plain torch"
    steps, _ = trainer.algorithm._with_advantages(trainer.learner.prepare(batch))
    loss = NoLoss(0.2, 0.2, 0.5, 0.0)
    (terms,) = trainer.learner.descend(
        loss, steps, trainer.algorithm.optimizer, Descent(None, 1, 1)
    )
    assert (terms["loss"], terms["grad_norm"]) == (0, 0)


def test_a_changed_built_in_network_keeps_its_weights_and_its_layers():
    raw = ("algorithm.epochs=1", "model.normalize_observations=false", "rollout.steps=8")
    config = config_for("CartPole-v1", "model.id=toy_models:with_gelu", *raw)
    collector = collector_for(config)
    policy = collector.player.policy
    assert policy.model.actor[0].bias.tolist() == [0.5] * 8
    batch = collector.collect(1, 0)
    logits = policy.model.actor(batch.steps["obs"])
    expected = torch.distributions.Categorical(logits=logits).log_prob(batch.steps["action"])
    torch.testing.assert_close(batch.steps["log_prob"], expected)
    assert trainer_for(config, policy).update(batch, 1)["approx_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("setting", "acting", "updates"),
    [
        ("algorithm.type=dqn", "compiled kernels", "compiled kernels, because the network is"),
        ("learner.fast_path=false", "plain torch", "plain torch, because learner.fast_path"),
        ("learner.workers=2", "compiled kernels", "plain torch, because learner.workers"),
        ("model.memory=gru", "plain torch", "plain torch, because the network is recurrent"),
        ("algorithm.type=a2c:A2C", "compiled kernels", "plain torch, because algorithm.type"),
    ],
)
def test_a_dry_run_says_which_path_runs_and_why(tmp_path, setting, acting, updates):
    plan = dry_run(config_for("CartPole-v1", "learner.device=cpu", setting), tmp_path, None)
    text = plan_text(plan)
    assert f"For acting it uses {acting}" in text
    assert f"For updates on a CPU it uses {updates}" in text
