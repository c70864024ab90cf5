"""Recurrent policies: the state that collection carries is the one that training meets."""

import copy

import pytest
import torch
from builders import CUDA, assert_same_batch, collector_for, config_for, trainer_for

from rllib_lite.algorithms.backends.windows import cut_into_windows
from rllib_lite.data import Batch

OWN = "model.id=custom_models:Remembering"
MODELS = pytest.mark.parametrize("model", ["model.memory=lstm", "model.memory=gru", OWN])


def sharpened(config):
    """A collector whose actions depend strongly on its state."""
    collector = collector_for(config)
    for parameter in collector.player.policy.parameters():
        parameter.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(parameter.numel()))
    return collector


def whole_episode(policy, obs):
    """One pass from the initial state: the outputs and the values."""
    outputs, _ = policy([obs[None]], [part[None] for part in policy.initial_state()])
    return outputs[0], policy.values_of_last_forward()[0]


@MODELS
@torch.no_grad()
def test_ten_steps_in_windows_of_four_recompute_their_log_probabilities(model):
    settings = (model, "rollout.envs=1", "rollout.steps=10")
    collector = sharpened(config_for("toy_envs:Counter", *settings, length=10))
    policy, batch = collector.player.policy, collector.collect(1, 0)
    obs, final_obs = batch.steps["obs"], batch.rows["final_obs"]
    windows, values, final_values = cut_into_windows(policy, batch, [obs], [final_obs], 4, True)
    assert (windows.starts.tolist(), windows.lengths.tolist()) == ([0, 4, 8], [4, 4, 2])
    outputs = windows.run(policy, [obs[windows.padded_steps]])[0][windows.is_step]
    log_probs, _ = policy.distribution.assess(outputs, batch.steps["action"])
    torch.testing.assert_close(log_probs, batch.steps["log_prob"])
    _, expected = whole_episode(policy, torch.cat([obs, final_obs]))
    torch.testing.assert_close(torch.cat([values, final_values]), expected)


@MODELS
@torch.no_grad()
def test_state_starts_anew_carries_across_batches_and_stays_in_its_slot(model):
    collector = sharpened(config_for("CartPole-v1", model, "rollout.envs=3", "rollout.steps=7"))
    policy = collector.player.policy
    batch = Batch.concat([collector.collect(number + 1, number) for number in range(8)])
    episodes = batch.rows["episode_id"].unique()
    assert 3 < len(episodes) < len(batch)
    for episode in episodes:
        steps = batch[batch.rows["episode_id"] == episode].steps
        outputs, _ = whole_episode(policy, steps["obs"])
        log_probs, _ = policy.distribution.assess(outputs, steps["action"])
        torch.testing.assert_close(log_probs, steps["log_prob"], rtol=1e-4, atol=1e-4)


def test_open_episodes_keep_their_state():
    config = config_for("CartPole-v1", OWN, "rollout.steps=5")
    original, restored = sharpened(config), sharpened(config)
    original.collect(1, 0)
    assert restored.restore(original.save()) == 0
    assert_same_batch(restored.collect(2, 1), original.collect(2, 1))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("estimator", ["gae", "grpo"])
def test_padding_counts_for_nothing(estimator, device):
    """Windows trained one at a time have no padding, and must give the same update."""
    groups = ("rollout.mode=groups", "rollout.groups=2", "rollout.group_size=3")
    one_update = ("algorithm.epochs=1", "algorithm.minibatch_size=9999", "algorithm.window=8")
    settings = (
        OWN,
        *groups,
        *one_update,
        "model.normalize_observations=false",
        f"algorithm.estimator={estimator}",
    )
    collector = collector_for(config_for("CartPole-v1", *settings))
    batch, policy = collector.collect(1, 0), collector.player.policy
    together, apart = (
        trainer_for(
            config_for("CartPole-v1", *settings, *more), copy.deepcopy(policy), device
        ).update(batch, 1)
        for more in ((), ("learner.micro_batch_size=8",))
    )
    assert together == pytest.approx(apart, rel=1e-3, abs=1e-6)
    assert together["approx_kl"] == pytest.approx(0, abs=1e-6)
    assert together["entropy"] == pytest.approx(batch.steps["entropy"].mean().item(), rel=1e-4)
