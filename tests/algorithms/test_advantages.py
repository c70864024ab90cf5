import numpy as np
import pytest
import torch
from builders import batch_of, grouped_batch
from hypothesis import given
from hypothesis import strategies as st

from rllib_lite.algorithms.advantages import critic_free_advantages, discounted_sums, gae
from rllib_lite.algorithms.losses import clipped_surrogate, step_weights
from rllib_lite.algorithms.reward_scaling import ReturnScaler
from rllib_lite.config.sections.algorithms import PPOSettings, scheduled
from rllib_lite.data.fields import End


def advantages(batch, estimator, **settings):
    return critic_free_advantages(batch, PPOSettings(estimator=estimator, **settings)).tolist()


def test_the_target_bootstraps_unless_the_episode_terminated():
    batch = batch_of([[1], [1], [1]], ends=[End.TRUNCATED, End.TERMINATED, End.CUT])
    values, final = torch.full((3,), 4.0), torch.full((3,), 10.0)
    _, targets = gae(batch, batch.steps["reward"], values, final, gamma=0.9, lam=0.95)
    assert targets.tolist() == pytest.approx([10, 1, 10])


def test_gae_by_hand():
    batch = batch_of([[1, 2, 3], [5]], ends=[End.TERMINATED, End.CUT])
    values, final = torch.tensor([2.0, 4.0, 1.0, 1.0]), torch.tensor([99.0, 2.0])
    found, _ = gae(batch, batch.steps["reward"], values, final, gamma=0.5, lam=0.5)
    # The TD errors are 1, -1.5, 2 and 5; each advantage adds a quarter of the next in its row.
    assert found.tolist() == [0.75, -1, 2, 5]


@given(st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=40), min_size=1), st.floats(0, 1))
def test_the_doubling_scan_equals_a_plain_loop(rows, discount):
    expected = [
        sum(reward * discount**ahead for ahead, reward in enumerate(row[at:]))
        for row in rows
        for at in range(len(row))
    ]
    batch = batch_of(rows)
    found = discounted_sums(batch.steps["reward"].double(), discount, batch.offsets)
    assert found.tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("grpo", [-1, 0, 0, 1, 0]),
        ("dr_grpo", [-2, 0, 0, 2, 0]),
        ("rloo", [-3, 0, 0, 3, 0]),
        ("reinforce++-baseline", [-(2**0.5), 0, 0, 2**0.5, 0]),
        ("toy_envs:all_ones", [1, 1, 1, 1, 1]),
    ],
)
def test_group_estimators_by_hand(estimator, expected):
    batch = batch_of([[1], [1, 2], [5], [9]], groups=[3, 3, 3, 1])
    assert advantages(batch, estimator) == pytest.approx(expected, abs=1e-5)


def test_reinforce_plus_plus_standardises_the_reward_to_come():
    found = advantages(batch_of([[2, 2], [1]]), "reinforce++", gamma=0.5)
    assert found == pytest.approx([1.5**0.5, 0, -(1.5**0.5)], abs=1e-5)


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo", "reinforce++-baseline"])
def test_equal_rewards_and_a_group_of_one_have_exactly_zero_advantage(estimator):
    assert advantages(grouped_batch([[0.1] * 7, [3.3], [0, 1]]), estimator)[:8] == [0] * 8


def test_the_clip_has_separate_bounds_and_only_ever_lowers_the_objective():
    ratio = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.25])
    advantage = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0])
    loss = clipped_surrogate(ratio, advantage, low=0.2, high=0.3)
    assert loss.tolist() == pytest.approx([-1.3, 2, -0.5, 0.8, -1.25])


def test_steps_or_episodes_weigh_the_same():
    batch = batch_of([[0], [0, 0, 0]], loss_mask=[True, True, False, True])
    assert step_weights(batch, "step").tolist() == [1, 1, 0, 1]
    assert step_weights(batch, "episode").tolist() == [1, 0.5, 0, 0.5]


def test_schedules():
    assert [scheduled(8, "linear", n, 4) for n in (1, 3, 4)] == [8, 4, 2]
    assert [scheduled(8, "cosine", n, 3) for n in (1, 2, 3)] == pytest.approx([8, 6, 2])
    assert scheduled(8, "constant", 4, 4) == 8


def test_reward_scaling_carries_the_return_over_a_cut():
    scaler = ReturnScaler(0.5, torch.device("cpu"), are_centred=False)
    first = batch_of([[2, 2], [4]], ends=[End.CUT, End.TERMINATED])
    scaler.scale(first, first.steps["reward"])
    second = batch_of([[1], [1]], episodes=[0, 2])
    scaled = scaler.scale(second, second.steps["reward"])
    assert scaled.tolist() == pytest.approx([1 / np.std([2, 3, 4, 2.5, 1])] * 2)
