import copy

import pytest
import torch
from builders import BOTH_PATHS, CUDA, collector_for, config_for, trainer_for
from toy_envs import ACTIONS, Match

from rllib_lite.algorithms.backends.autograd import AutogradBackend
from rllib_lite.algorithms.backends.cuda_graphs import CudaGraphBackend
from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.errors import NonFiniteError

PLAIN = "learner.fast_path=false"
ONE_UPDATE = ("algorithm.epochs=1", "algorithm.minibatch_size=100000")


def prepared(config, device="cpu", backend=None):
    collector = collector_for(config)
    trainer = trainer_for(config, copy.deepcopy(collector.player.policy), device, backend=backend)
    return trainer, collector.collect(1, 0)


def weights(trainer):
    return torch.cat([p.detach().flatten().cpu() for p in trainer.learner.policy.parameters()])


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("actions", ACTIONS)
@BOTH_PATHS
def test_the_first_update_sees_the_policy_that_collected(actions, device, path):
    overrides = ("rollout.steps=8", path, *ONE_UPDATE)
    trainer, batch = prepared(config_for("toy_envs:Anything", *overrides, actions=actions), device)
    before = weights(trainer)
    metrics = trainer.update(batch, 1)
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert metrics["entropy"] == pytest.approx(batch.steps["entropy"].mean().item(), rel=1e-4)
    assert not torch.equal(weights(trainer), before)
    assert {tensor.device.type for tensor in trainer.learner.policy.state_dict().values()} == {
        device
    }


@pytest.mark.parametrize(
    ("actions", "estimator"),
    [
        ("discrete", "gae"),
        ("multi-discrete", "grpo"),
        ("multi-binary", "rloo"),
        ("box", "dr_grpo"),
        ("discrete", "reinforce++"),
    ],
)
@BOTH_PATHS
def test_learns_to_match_its_observation(actions, estimator, path):
    overrides = ("rollout.mode=groups", "rollout.envs=64", "algorithm.learning_rate=3e-3")
    more = (f"algorithm.estimator={estimator}", "model.initial_log_std=-1.5")
    config = config_for("toy_envs:Match", *overrides, *more, path, actions=actions)
    collector = collector_for(config)
    trainer = trainer_for(config, policy := collector.player.policy)

    def error():
        right = Match(actions).right
        return sum(abs(torch.tensor(policy.act(n)) - torch.tensor(right[n])).sum() for n in (0, 1))

    assert error() > 1
    for iteration in range(1, 26):
        trainer.update(collector.collect(iteration, iteration), iteration)
    assert error() < 0.3


@pytest.mark.parametrize("steps", [1, 65])
def test_an_odd_batch_leaves_finite_weights(steps):
    overrides = ("rollout.envs=1", f"rollout.steps={steps}", "algorithm.minibatch_size=64")
    trainer, batch = prepared(config_for("CartPole-v1", *overrides))
    assert trainer.update(batch, 1)["updates"] == (10 if steps == 1 else 20)
    assert weights(trainer).isfinite().all()


def test_micro_batches_change_nothing():
    results = []
    for size in ("null", 7):
        trainer, batch = prepared(
            config_for("Pendulum-v1", f"learner.micro_batch_size={size}", "rollout.steps=8", PLAIN)
        )
        trainer.update(batch, 1)
        results.append(weights(trainer))
    torch.testing.assert_close(*results)


@BOTH_PATHS
def test_target_kl_ends_the_updates_early(path):
    overrides = ("algorithm.epochs=20", "algorithm.learning_rate=0.01", path)
    counts = [
        Trainer.update(*prepared(config_for("CartPole-v1", *overrides, limit)), 1)["updates"]
        for limit in ("algorithm.target_kl=null", "algorithm.target_kl=1e-4")
    ]
    assert counts[0] == 160
    assert 1 <= counts[1] < 10


def test_the_gradient_is_clipped_to_its_norm():
    trainer, batch = prepared(
        config_for("CartPole-v1", "algorithm.max_grad_norm=0.01", PLAIN, *ONE_UPDATE)
    )
    assert trainer.update(batch, 1)["grad_norm"] > 1
    gradient = torch.cat([p.grad.flatten() for p in trainer.learner.policy.parameters()])
    assert gradient.norm().item() == pytest.approx(0.01)


@BOTH_PATHS
def test_the_loss_adds_its_terms_by_their_weights(path):
    overrides = (path, "algorithm.value_coef=0.25", "algorithm.entropy_coef=0.5", *ONE_UPDATE)
    found = Trainer.update(*prepared(config_for("CartPole-v1", *overrides)), 1)
    expected = found["policy_loss"] + 0.25 * found["value_loss"] - 0.5 * found["entropy"]
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_bf16_is_close_to_float32_and_keeps_float32_weights(device):
    losses = []
    for bf16 in ("false", "true"):
        trainer, batch = prepared(config_for("CartPole-v1", f"learner.bf16={bf16}", PLAIN), device)
        losses.append(trainer.update(batch, 1)["loss"])
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    assert weights(trainer).dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_learner_restored_from_its_state_goes_on_identically(device):
    overrides = ("model.normalize_observations=true", "algorithm.normalize_rewards=true")
    first, batch = prepared(config := config_for("CartPole-v1", *overrides), device)
    first.update(batch, 1)
    second, _ = prepared(config, device)
    second.load({name: tensor.clone() for name, tensor in first.state().items()})
    assert first.update(batch, 2) == second.update(batch, 2)
    assert torch.equal(weights(first), weights(second))


@BOTH_PATHS
def test_an_overflowing_loss_names_its_term_and_episode(path):
    trainer, batch = prepared(config_for("CartPole-v1", "algorithm.normalize_rewards=false", path))
    batch.steps["reward"][batch.offsets[3]] = 1e30
    episode, seed = batch.rows["episode_id"][3], batch.rows["seed"][3]
    with pytest.raises(NonFiniteError, match=f"value_loss .* episode {episode}, with seed {seed}"):
        trainer.update(batch, 1)


def test_a_spoiled_gradient_names_its_parameter_and_reaches_no_weight():
    trainer, batch = prepared(config_for("CartPole-v1", PLAIN))
    before = weights(trainer)
    trainer.learner.policy.model.actor[0].bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(NonFiniteError, match=r"gradient of model\.actor\.0\.bias .* episode \d+"):
        trainer.update(batch, 1)
    assert torch.equal(weights(trainer), before)


def test_flat_adam_equals_torchs():
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    flat, plain = FlatAdam(ours), torch.optim.Adam(theirs.parameters(), 0.1, eps=1e-5)
    for inputs in torch.randn(5, 4, 3):
        flat.gradient.zero_()
        plain.zero_grad()
        for module in (ours, theirs):
            module(inputs).square().sum().backward()
        flat.step(0.1)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("actions", ACTIONS)
def test_a_cuda_graph_makes_the_updates_of_the_plain_path(actions, device):
    overrides = ("rollout.steps=25", "algorithm.minibatch_size=64", "algorithm.entropy_coef=0.1")
    more = ("algorithm.clip_schedule=linear", "iterations=2", "algorithm.learning_rate=1e-2")
    config = config_for(
        "toy_envs:Anything", *overrides, *more, "model.channels=[]", actions=actions
    )
    (graphed, batch), (plain, _) = (
        prepared(config, device),
        prepared(config, device, AutogradBackend),
    )
    assert isinstance(graphed.backend, CudaGraphBackend)
    for iteration, own in enumerate((batch, batch[::2]), 1):
        expected = pytest.approx(plain.update(own, iteration), rel=1e-3, abs=1e-5)
        assert graphed.update(own, iteration) == expected
    torch.testing.assert_close(weights(graphed), weights(plain), rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("memory", ["null", "gru"])
def test_a_batch_of_older_weights_is_weighed_by_importance(memory, device):
    raw = ("model.normalize_observations=false", "algorithm.normalize_rewards=false")
    overrides = ("rollout.overlap=true", f"model.memory={memory}", *raw, *ONE_UPDATE)
    trainer, batch = prepared(config_for("CartPole-v1", *overrides), device)
    steps, _ = trainer.algorithm._with_advantages(trainer.learner.prepare(batch.to(device)))
    # As if the old policy had been twice as likely to take even steps, and a fifth for odd ones.
    ratios = torch.tensor([0.5, 5.0]).repeat(batch.num_steps // 2)
    batch.steps["log_prob"] -= ratios.log()
    metrics = trainer.update(batch, 1)
    expected = -(steps.samples.columns["advantage"].cpu() * ratios.clamp(max=2)).mean()
    assert metrics["policy_loss"] == pytest.approx(float(expected), abs=1e-3)
    assert metrics["clip_fraction"] == 0
    assert metrics["staleness"] == pytest.approx((0.1931 + 2.3906) / 2, abs=1e-3)
