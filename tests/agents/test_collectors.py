"""What collectors play and store, and how they bring open episodes back."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import assert_same_batch, collector_for, config_for
from toy_envs import NESTED

from rllib_lite.agents.episodes import Episode
from rllib_lite.agents.evaluation import play_to_the_end
from rllib_lite.base.seeds import evaluation_seed, training_seed
from rllib_lite.base.spaces import SpaceTree
from rllib_lite.data import Batch
from rllib_lite.data.fields import End
from rllib_lite.envs.native import NativeSlots
from rllib_lite.envs.slots import SeparateSlots
from rllib_lite.errors import EnvError, InputError

GROUPS = ("rollout.mode=groups", "rollout.groups=3", "rollout.group_size=4")


def test_no_transition_is_invented_across_a_reset():
    config = config_for("toy_envs:Counter", "rollout.envs=1", "rollout.steps=6")
    batch = collector_for(config).collect(1, 0)
    transitions = []
    for index in range(len(batch)):
        row = batch[index]
        seen = [*row.steps["obs"].flatten().tolist(), row.rows["final_obs"].item()]
        transitions += zip(seen, seen[1:], strict=False)  # noqa: RUF007
    assert transitions == [(0, 1), (1, 2), (2, 3)] * 2


def test_an_episode_goes_on_in_the_next_batch():
    overrides = ("rollout.envs=1", "rollout.steps=3")
    collector = collector_for(config_for("toy_envs:Counter", *overrides, length=5, truncates=True))
    rows = Batch.concat([collector.collect(1, 0), collector.collect(2, 0)]).rows
    assert rows["end"].tolist() == [End.CUT, End.TRUNCATED, End.CUT]
    assert rows["episode_id"].tolist() == [0, 0, 1]
    assert rows["episode_return"].tolist() == rows["episode_length"].tolist() == [3, 5, 1]
    assert rows["policy_version"].tolist() == [0, 1, 1]


@pytest.mark.parametrize("overrides", [("rollout.envs=4", "env.max_episode_steps=20"), GROUPS])
def test_the_native_vector_form_plays_what_separate_environments_do(overrides):
    native = collector_for(config_for("CartPole-v1", *overrides, "env.native_vector=true"))
    separate = collector_for(config_for("CartPole-v1", *overrides, "env.native_vector=false"))
    assert isinstance(native.player.slots, NativeSlots)
    assert isinstance(separate.player.slots, SeparateSlots)
    for iteration in (1, 2):
        assert_same_batch(native.collect(iteration, 0), separate.collect(iteration, 0))


def test_a_vector_form_that_differs_from_separate_copies_is_not_used(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "Noisy-v0",
        "toy_envs:CartPoleEnv",
        max_episode_steps=50,
        vector_entry_point="toy_envs:NoisyVector",
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert isinstance(collector_for(config_for(spec.id)).player.slots, SeparateSlots)


def test_a_group_shares_its_reset_and_not_its_sampling():
    config = config_for("CartPole-v1", *GROUPS, "rollout.envs=5", "rollout.workers=2")
    batch = Batch.concat([collector_for(config, rank).collect(2, 1) for rank in (0, 1)])
    assert batch.rows["group_id"].tolist() == [3] * 4 + [4] * 4 + [5] * 4
    assert End.CUT not in batch.rows["end"].tolist()
    starts = batch.steps["obs"][batch.offsets[:-1]].reshape(3, 4, 4)
    assert (starts == starts[:, :1]).all()
    assert len(starts[:, 0].unique(dim=0)) == 3
    assert len({tuple(batch[row].steps["action"].tolist()) for row in range(12)}) == 12


def test_nested_observations_are_stored_with_their_shapes_and_dtypes():
    batch = collector_for(config_for("toy_envs:Anything", "rollout.steps=5")).collect(1, 0)
    NESTED.seed(batch.rows["seed"][0].item())
    first = NESTED.sample()
    for leaf in SpaceTree(NESTED).leaves:
        stored = batch.steps[leaf.key("obs")].numpy()
        assert (stored.shape, stored.dtype) == ((40, *leaf.space.shape), leaf.space.dtype)
        np.testing.assert_array_equal(stored[0], leaf.pick(first))


def test_box_actions_are_stored_unclipped():
    batch = collector_for(config_for("toy_envs:Anything", actions="box")).collect(1, 0)
    assert batch.steps["action"].abs().max() > 0.5
    torch.testing.assert_close(
        batch.steps["action"].clamp(-0.5, 0.5).sum((1, 2)), batch.steps["reward"]
    )


def test_success_comes_from_info_or_else_from_the_return():
    def success(*overrides, **kwargs):
        batch = collector_for(
            config_for("toy_envs:Counter", *GROUPS, *overrides, **kwargs)
        ).collect(1, 0)
        return set(batch.rows["info", "success"].tolist()) if "info" in batch.rows else None

    assert success() is None
    assert success("env.success_return=3") == {1}
    assert success("env.success_return=3", success=False) == {0}


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "toy_envs:Anything"]
)
def test_open_episodes_are_restored_by_replay(env, tmp_path):
    config = config_for(env, "rollout.envs=6", "rollout.steps=17")
    original = collector_for(config)
    restored = collector_for(config)
    for iteration in (1, 2):
        original.collect(iteration, 0)
        original.save().write(tmp_path / "open.arrow")
    assert restored.restore(Batch.read(tmp_path / "open.arrow")) == 0
    assert_same_batch(restored.collect(3, 0), original.collect(3, 0))
    assert_same_batch(restored.save(), original.save())


def test_episodes_that_do_not_replay_are_replaced_by_fresh_ones():
    config = config_for("toy_envs:Unseeded", "rollout.envs=2", "rollout.steps=2", length=9)
    original = collector_for(config)
    restored = collector_for(config)
    original.collect(1, 0)
    assert restored.restore(original.save()) == 2
    rows = restored.collect(2, 0).rows
    assert (rows["episode_id"].tolist(), rows["episode_length"].tolist()) == ([2, 3], [2, 2])


def test_nan_during_a_replay_is_a_fault_to_retry_and_costs_no_episode(monkeypatch):
    config = config_for("toy_envs:Scripted", "rollout.steps=3")
    healthy = collector_for(config)
    healthy.collect(1, 0)
    ailing = collector_for(config)
    monkeypatch.setattr(
        "toy_envs.Scripted.step", lambda env, _: (env.obs, np.nan, False, False, {})
    )
    with pytest.raises(EnvError, match="reward holds NaN"):
        ailing.restore(healthy.save())


def test_evaluation_does_not_favour_short_episodes():
    player = collector_for(config_for("toy_envs:Uneven", "rollout.envs=3")).player
    results = play_to_the_end(player, [Episode(n, n, seed=n) for n in range(40)], None)
    assert results["length"].tolist() == [1, 50] * 20


def test_training_and_evaluation_seeds_never_meet_or_repeat():
    training = {training_seed(0, number) for number in range(20_000)}
    evaluation = {evaluation_seed(0, number) for number in range(20_000)}
    assert len(training) == len(evaluation) == 20_000
    assert max(training) < 2**30 <= min(evaluation) <= max(evaluation) < 2**31


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raises", EnvError, rf"(?s)seed {training_seed(0, 0)}.*toy_envs.py.*the market is closed"),
        ("nan-obs", EnvError, r"observation holds NaN or infinity in episode 0, with seed \d+"),
        ("inf-reward", EnvError, r"reward holds NaN or infinity in episode 0, with seed \d+"),
        ("old-api", InputError, r"return \(obs, reward, terminated, truncated, info\)"),
        ("shape", InputError, r"obs is of shape \(\) .* but observation_space says Box"),
    ],
)
def test_a_misbehaving_environment_is_explained(how, kind, message):
    with pytest.raises(kind, match=message):
        collector_for(config_for("toy_envs:Broken", how=how)).collect(1, 0)
