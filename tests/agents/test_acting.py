"""The compiled actors against the plain one, and the noise that both draw."""

import numpy as np
import pytest
import torch
from builders import collector_for, config_for
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from small_tasks.random_policies import observations_for, played, policies

from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.data import Batch
from rllib_lite.policies.noise import uniform_noise
from rllib_lite.policies.policy import Policy

CHANGE_BOTH = "kernels/acting.py no longer acts as PlainActor and the distributions do"


@settings(max_examples=60)
@given(st.sampled_from(["usual", "values", "squashed"]).flatmap(policies), st.integers(1, 150))
def test_the_kernel_acts_as_the_plain_actor_and_each_row_stands_alone(policy, rows):
    obs = observations_for(policy, rows)
    episode_ids = np.arange(rows)
    policy.observe([torch.tensor(leaf * 2 if leaf.dtype.kind == "f" else leaf) for leaf in obs])
    if policy.head != "usual":
        policy.distribution.random_share.fill_(0.3)
    for key in (None, 7):
        actions, assessed = played(policy, obs, episode_ids, key)
        plain_actions, plain_assessed = played(policy, obs, episode_ids, key, is_plain=True)
        np.testing.assert_allclose(actions, plain_actions, 1e-3, 1e-3, err_msg=CHANGE_BOTH)
        if policy.head != "squashed":  # Near the bounds, its density magnifies any rounding.
            np.testing.assert_allclose(assessed, plain_assessed, 1e-4, 1e-4, err_msg=CHANGE_BOTH)
    last_alone, _ = played(policy, [leaf[-1:] for leaf in obs], episode_ids[-1:], key)
    assert last_alone.tobytes() == actions[-1].tobytes()


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
def test_it_samples_what_it_claims(space, is_plain):
    policy = Policy(spaces.Box(0, 1, (1,)), space, ModelConfig(hidden=[]), False)
    bias = torch.tensor([0.1, 0.3, 0.6]).log()[: policy.distribution.size]
    policy.model.actor[0].bias.data = bias
    obs = [np.zeros((40_000, 1), "f")]
    actions, _ = played(policy, obs, np.arange(40_000), 0, is_plain=is_plain)
    if space.shape:
        np.testing.assert_allclose(actions.mean(0), bias, atol=0.02)
        np.testing.assert_allclose(np.cov(actions.T), np.eye(2), atol=0.03)
    else:
        np.testing.assert_allclose(np.bincount(actions) / 40_000, [0.1, 0.3, 0.6], atol=0.01)


def test_noise_is_uniform_and_unrelated_between_keys_episodes_and_steps():
    episode_ids = np.arange(20_000)
    steps = episode_ids % 7
    noise = np.hstack(
        [
            uniform_noise(0, episode_ids, steps, 2),
            uniform_noise(1, episode_ids, steps, 1),
            uniform_noise(0, episode_ids + 1, steps, 1),
            uniform_noise(0, episode_ids, steps + 1, 1),
        ]
    )
    np.testing.assert_allclose(noise.mean(0), 0.5, atol=0.01)
    np.testing.assert_allclose(12 * np.cov(noise.T), np.eye(5), atol=0.03)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", "learner.fast_path=false"),
        ("CartPole-v1", "model.memory=lstm"),
        ("CartPole-v1", "model.memory=gru rollout.mode=groups rollout.groups=4"),
        ("CartPole-v1", "model.id=toy_models:InPlace"),
        ("CartPole-v1", "algorithm.type=dqn"),
        ("Pendulum-v1", "algorithm.type=sac"),
    ],
)
def test_the_number_of_collectors_changes_no_action(env, settings):
    def collected(collectors):
        sizes = (f"rollout.workers={collectors}", "rollout.envs=4", "rollout.steps=40")
        config = config_for(env, *sizes, *settings.split())
        return Batch.concat([collector_for(config, n).collect(1, 0) for n in range(collectors)])

    by_one = collected(1)
    by_three = collected(3)
    assert by_one.rows["episode_id"].tolist() == by_three.rows["episode_id"].tolist()
    assert torch.equal(by_one.steps["action"], by_three.steps["action"])
