import numpy as np
import pytest
import torch
from builders import CUDA, collector_for, config_for

from rllib_lite.data.fields import End
from rllib_lite.errors import InputError
from rllib_lite.pipeline.sources.fitting import RealSteps, fit, is_validation
from rllib_lite.pipeline.sources.imagination import imagine


def gathered(env, *overrides, **kwargs):
    config = config_for(env, "dynamics={rollouts: 50, horizon: 6}", *overrides, **kwargs)
    collector = collector_for(config)
    policy = collector.player.policy
    return config, policy, [RealSteps.of(collector.collect(n + 1, n), policy) for n in (0, 1)]


def test_transitions_end_with_their_row():
    _, _, (data, _) = gathered("toy_envs:Counter", "rollout.envs=1", "rollout.steps=5", reward=7.0)
    assert data.obs[:, 0].tolist() == [0, 1, 2, 0, 1]
    assert data.targets.tolist() == [[1, 7]] * 5
    assert data.terminated.tolist() == [0, 0, 1, 0, 0]
    _, _, (data, _) = gathered("toy_envs:Counter", truncates=True)
    assert not data.terminated.any()


def test_validation_takes_whole_episodes():
    assert is_validation(torch.arange(10), 0.2).nonzero()[:, 0].tolist() == [4, 9]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_ensemble_beats_predicting_no_change(env, device):
    settings = ("rollout.envs=30", "rollout.steps=50", "dynamics.minibatch_size=64")
    config, policy, (data, fresh) = gathered(env, *settings)
    model = policy.dynamics_model.to(device)
    metrics = fit(model, data, config.dynamics, 0)
    assert max(metrics["dynamics_train_loss"], metrics["dynamics_validation_loss"]) < 0
    predicted = model(fresh.inputs.to(device)).means.mean(0).cpu()
    assert ((predicted - fresh.targets).abs().mean(0) < 0.3 * fresh.targets.abs().mean(0)).all()


def test_a_fit_that_does_not_help_stops_early_and_is_undone():
    config, policy, (data, _) = gathered("CartPole-v1", "dynamics.learning_rate=1000")
    before = policy.dynamics_model.weights[0].clone()
    assert fit(policy.dynamics_model, data, config.dynamics, 0)["dynamics_epochs"] == 3
    assert torch.equal(policy.dynamics_model.weights[0], before)


def test_imagined_rollouts_branch_from_real_steps_and_learn_reward_and_termination():
    settings = ("dynamics.minibatch_size=32", "dynamics.horizon=4", "dynamics.stochastic=false")
    config, policy, (data, _) = gathered("toy_envs:Counter", *settings, length=6, reward=7.0)
    fit(policy.dynamics_model, data, config.dynamics, 0)
    batch = imagine(config, policy, data.obs.numpy(), 1)
    starts = batch.steps["obs"][batch.offsets[:-1], 0].tolist()
    assert set(starts) == {0, 1, 2, 3, 4, 5}
    assert batch.lengths.tolist() == [min(6 - start, 4) for start in starts]
    assert batch.rows["end"].tolist() == [
        End.TERMINATED if s > 1 else End.TRUNCATED for s in starts
    ]
    np.testing.assert_allclose(batch.steps["reward"], 7, atol=0.1)


def test_imagined_steps_have_the_noise_of_real_ones():
    config, policy, _ = gathered("Pendulum-v1", "rollout.steps=2")
    model = policy.dynamics_model
    rng = torch.Generator().manual_seed(0)
    inputs = torch.randn(4000, 4, generator=rng)
    # A counter, a column with a little noise, one with much, and a reward.
    targets = 1 + torch.tensor([0, 0.1, 5, 1]) * torch.randn(4000, 4, generator=rng)
    terminated = (torch.rand(4000, generator=rng) < 0.2).float()
    fit(
        model,
        RealSteps(inputs, inputs, targets, terminated, torch.arange(4000)),
        config.dynamics,
        0,
    )
    deltas, rewards, ends = model.sample(inputs, np.random.default_rng(0))
    np.testing.assert_allclose(deltas.std(0), [0, 0.1, 5], rtol=0.1)
    assert rewards.std() < 0.2
    assert ends.float().mean() == pytest.approx(0.2, abs=0.04)


def test_predictions_take_one_step_or_a_batch():
    model = gathered("Pendulum-v1", "rollout.steps=2")[1].dynamics_model
    obs, actions = np.ones((4, 3)), np.full((4, 1), 9.0)
    delta = model.predict_delta(obs, actions)
    np.testing.assert_allclose(model.predict_next(obs[0], [2]), 1 + delta[0], rtol=1e-5)
    with pytest.raises(InputError, match=r"shapes \(4, 3\) and \(1,\)"):
        model.predict_next(obs, actions[0])
