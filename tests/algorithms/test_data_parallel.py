"""Several learners over real gloo, in Ray workers, against one learner in this process."""

import pytest
import torch
from builders import collector_for, config_for
from toy_workers import SharedUpdate, update_alone

from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def learners(ray_cluster):
    worker = RayClassWithInitArgs(SharedUpdate)
    with RayWorkerGroup(RayResourcePool([2]), worker, timeout=120) as group:
        yield group


@pytest.mark.parametrize(
    "overrides",
    [
        "rollout.envs=3 rollout.steps=21 algorithm.minibatch_size=32",  # Minibatches of 32 and 31.
        "rollout.envs=1 rollout.steps=5 model.activation=relu learner.micro_batch_size=2",
        "rollout.envs=1 rollout.steps=1",  # One step, so a learner has nothing.
        "rollout.mode=groups algorithm.estimator=grpo algorithm.loss_average=episode",
        "algorithm.target_kl=1e-4 algorithm.learning_rate=0.01",
        "algorithm.type=a2c:A2C",
        "algorithm.type=a2c:A2C rollout.envs=1 rollout.steps=1",
    ],
)
def test_two_learners_match_one(learners, overrides):
    config = config_for("CartPole-v1", *overrides.split())
    collector = collector_for(config)
    case = config, collector.player.policy, collector.collect(1, 0)
    first, second = learners.execute_all_sync("update", *case)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, update_alone(*case), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("micro_batch_size", ["null", 1, 3])
def test_losses_are_averaged_over_all_steps_however_they_are_split(learners, micro_batch_size):
    one_update = ("algorithm.epochs=1", f"learner.micro_batch_size={micro_batch_size}")
    config = config_for(
        "toy_envs:Counter", "rollout.envs=1", "rollout.steps=4", "algorithm.gamma=0", *one_update
    )
    collector = collector_for(config)
    policy, batch = collector.player.policy, collector.collect(1, 0)
    assert batch.lengths.tolist() == [3, 1]
    # The critic says 0, so the three steps of one row lose 0, and the one step of the other 4.
    torch.nn.init.zeros_(policy.model.critic[-1].weight)
    batch.steps["reward"] = torch.tensor([0.0, 0.0, 0.0, 2.0])
    results = [
        *learners.execute_all_sync("update", config, policy, batch),
        update_alone(config, policy, batch),
    ]
    assert [metrics["value_loss"] for metrics, _ in results] == pytest.approx([1.0] * 3)


def test_learners_that_drift_apart_are_stopped(learners):
    config = config_for("CartPole-v1", "algorithm={type: toy_algorithms:Wrong, how: apart}")
    collector = collector_for(config)
    with pytest.raises(ValueError, match="the learners' states differ after iteration 1"):
        learners.execute_all_sync(
            "update", config, collector.player.policy, collector.collect(1, 0)
        )
