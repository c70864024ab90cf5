import shutil

import numpy as np
import pytest
import torch
from below_flow import train, train_to
from builders import batch_of, config_for
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import IN_PROCESS, metrics, off_policy

from rllib_lite import load_policy
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps
from rllib_lite.data import Batch
from rllib_lite.data.fields import End
from rllib_lite.errors import InputError
from rllib_lite.policies.policy import Policy
from rllib_lite.storage.checkpoints import weights_digest

CPU = torch.device("cpu")
SPACES = spaces.Box(-1e6, 1e6, (1,)), spaces.Box(0, 4, (1,))
RAW_INPUTS = "model={hidden: [2], normalize_observations: false}"
POLICY = Policy.for_run(config_for("any", "algorithm.type=sac", RAW_INPUTS), SPACES)


def rows(*given):
    """Each is (episode, its observations with the last, end). A reward equals its observation."""
    obs = torch.tensor([[float(x)] for _, own, _ in given for x in own[:-1]])
    rewards, ends = [own[:-1] for _, own, _ in given], [int(end) for *_, end in given]
    batch = batch_of(rewards, None, ends, [row[0] for row in given], obs=obs, action=obs)
    batch.rows["final_obs"] = torch.tensor([[float(own[-1])] for _, own, _ in given])
    return batch


def every(replay, n_step=1, gamma=0.5):
    """By observation: the reward, the discount and the next observation."""
    found = replay.transitions(np.arange(len(replay)), n_step, gamma, CPU)
    columns = found.obs[0][:, 0], found.reward, found.discount, found.next_obs[0][:, 0]
    return {obs: tuple(rest) for obs, *rest in torch.stack(columns, 1).tolist()}


def test_truncation_bootstraps_from_the_true_last_observation_and_termination_does_not():
    replay = ReplayBuffer(POLICY, 9)
    replay.add(rows((0, [1, 2, 3], End.TERMINATED), (1, [10, 20, 30], End.TRUNCATED)))
    assert every(replay) == {1: (1, 0.5, 2), 2: (2, 0, 3), 10: (10, 0.5, 20), 20: (20, 0.5, 30)}
    assert every(replay, 3) == {1: (2, 0, 3), 2: (2, 0, 3), 10: (20, 0.25, 30), 20: (20, 0.5, 30)}


def test_n_steps_follow_an_episode_into_the_next_batch():
    replay = ReplayBuffer(POLICY, 8)
    replay.add(rows((0, [1, 2], End.CUT), (1, [10, 20], End.CUT)))
    assert every(replay, 3)[1] == (1, 0.5, 2)
    replay.add(rows((0, [2, 4, 8, 16], End.CUT), (3, [50, 60], End.CUT)))  # 1 was restarted as 3.
    assert (every(replay, 3)[1], every(replay, 3)[10]) == ((3, 0.125, 8), (10, 0.5, 20))


def test_actions_are_those_that_the_environment_got():
    replay = ReplayBuffer(POLICY, 2)
    replay.add(rows((0, [1, 9, 0], End.CUT)))
    found = replay.transitions(np.arange(2), 1, 1, CPU)
    assert (found.action.tolist(), found.units.tolist()) == ([[1], [4]], [[-0.5], [1]])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 5), st.randoms())
def test_the_ring_is_a_window_over_the_episodes(slots, steps, window, n_step, rng):
    """An observation is 100 times its episode, plus its time."""
    replay, batches, ends = ReplayBuffer(POLICY, slots * steps * window), [], {}
    now = [100 * slot for slot in range(slots)]
    for _ in range(9):
        own = []
        for slot in range(slots):
            start = now[slot]
            for step in range(steps):
                now[slot] += 1
                end = rng.choice([End.TERMINATED, End.TRUNCATED, *[End.CUT] * 5])
                if end != End.CUT or step == steps - 1:
                    own.append((start // 100, list(range(start, now[slot] + 1)), end))
                    ends[start // 100] = now[slot], end
                    start = now[slot] = (
                        now[slot] if end == End.CUT else (start // 100 + slots) * 100
                    )
        batches.append(own)
        replay.add(rows(*own))
        expected = {}
        for x in (x for batch in batches[-window:] for _, seen, _ in batch for x in seen[:-1]):
            last, end = ends[x // 100]
            count = min(n_step, last - x)
            discount = 0 if (x + count, end) == (last, End.TERMINATED) else 0.5**count
            expected[x] = sum((x + k) * 0.5**k for k in range(count)), discount, x + count
        assert every(replay, n_step) == expected


def test_minibatches_derive_from_the_seed():
    replay = ReplayBuffer(POLICY, 50)
    replay.add(rows((0, list(range(51)), End.CUT)))

    def drawn(seed):
        return [own.reward.tolist() for own in StoredSteps(replay, seed, CPU, 4, 3).minibatches()]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len({tuple(own) for own in drawn(1)}) == 3


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("sac", "model.normalize_observations=true"),
        ("sac", "rollout.overlap=true"),
        ("dqn", "storage.keep_rollouts=1"),
        ("dqn", "env={id: 'simulators:Doors', action_mask: true}"),
        ("dqn", ["env.id=toy_envs:Spot", "storage.compression=zstd"]),
        ("td3:TD3", "seed=1"),
    ],
    ids=str,
)
def test_a_run_that_is_resumed_after_every_iteration_ends_on_the_same_weights(tmp_path, name, more):
    config = off_policy(name, *[more] if isinstance(more, str) else more)
    for iteration in range(1, config.iterations):
        train_to(iteration, config, tmp_path / "parts")
    parts, whole = (train(config, tmp_path / own) for own in ("parts", "whole"))
    assert parts["weights_digest"] == whole["weights_digest"]
    assert [line["replay_steps"] for line in metrics(tmp_path / "parts")] == [16, 32, *[48] * 5]
    states = {
        path.read_bytes() for path in tmp_path.glob("*/checkpoints/000007/learner.safetensors")
    }
    assert len(states) == 1  # With the temperature, the critics and the optimisers.


def test_no_checkpoint_grows_with_the_window(tmp_path):
    train(off_policy("dqn", "storage.keep_checkpoints=9", "algorithm.target_every=1"), tmp_path)
    assert len({path.stat().st_size for path in tmp_path.glob("checkpoints/*/learner*")}) == 1


def test_pruning_leaves_the_window_of_each_kept_checkpoint(tmp_path):
    config = off_policy("dqn", "storage={keep_rollouts: 1, keep_checkpoints: 2}")
    whole = train(config, tmp_path / "whole")
    train_to(6, config, run := tmp_path / "run")
    assert sorted(int(path.stem) for path in run.glob("rollouts/*")) == [4, 5, 6]
    (run / "checkpoints/000006/state.safetensors").write_bytes(b"")
    assert train(config, run)["weights_digest"] == whole["weights_digest"]


@pytest.mark.parametrize("setting", ["seed=0", "rollout.overlap=true"])
def test_the_latest_batch_is_collected_again_and_no_checkpoint_is_touched(
    tmp_path, caplog, setting
):
    config = off_policy("dqn", "storage={keep_rollouts: 1, keep_checkpoints: 2}", setting)
    train_to(6, config, run := tmp_path / "run")
    (run / "rollouts/000006.arrow").unlink()
    written_at = (run / "checkpoints/000006/state.safetensors").stat().st_mtime_ns
    assert train(config, run)["weights_digest"] == train(config, tmp_path / "b")["weights_digest"]
    assert "000006.arrow is missing. It has been collected again" in caplog.text
    assert (run / "checkpoints/000006/state.safetensors").stat().st_mtime_ns == written_at


def test_a_finished_run_is_extended_without_a_batch_that_is_gone(tmp_path, caplog):
    def config(iterations):
        return off_policy(
            "dqn", f"iterations={iterations}", "algorithm.replay_steps=96", "evaluation.every=null"
        )

    first = train(config(7), run := tmp_path / "run")
    (run / "rollouts/000004.arrow").unlink()
    shutil.copytree(run, tmp_path / "resumed")
    extended = train(config(11), run)
    assert "without the steps of the iterations up to 4" in caplog.text
    assert [line["replay_steps"] for line in metrics(run)][6:] == [96, 64, 80, 96, 96]
    assert weights_digest(load_policy(run, checkpoint=7).state_dict()) == first["weights_digest"]
    for iteration in (8, 9, 10):
        train_to(iteration, config(11), tmp_path / "resumed")
    assert train(config(11), tmp_path / "resumed")["weights_digest"] == extended["weights_digest"]
    assert caplog.text.count("is missing") == 2


def test_a_buffer_that_starts_late_draws_only_steps_that_it_holds(tmp_path):
    train(off_policy("dqn", "iterations=1"), tmp_path)
    replay = ReplayBuffer(load_policy(tmp_path), capacity=48, skipped=40)
    replay.add(Batch.read(tmp_path / "rollouts/000001.arrow"))
    places = replay.random_positions(np.random.default_rng(0), 1000)
    assert set(places) == {*range(40, 48), *range(8)}


def test_a_finished_run_does_without_its_batches(tmp_path):
    summary = train(config := off_policy("dqn"), tmp_path)
    shutil.rmtree(tmp_path / "rollouts")
    assert train(config, tmp_path) == summary
    assert not (tmp_path / "rollouts").exists()


def test_a_window_that_cannot_fit_is_refused_at_once(tmp_path):
    settings = ("algorithm={type: dqn, replay_steps: 1000000000}", "iterations=100000000")
    with pytest.raises(InputError, match=r"algorithm\.replay_steps comes to 1,000,000,000 steps"):
        train(config_for("simulators:Screen", *settings, *IN_PROCESS), tmp_path / "run")
