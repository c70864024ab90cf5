"""The whole flow with its workers on a Ray that the caller started."""

import gymnasium as gym
import pytest
import ray
import safetensors
from runs import eventually, metrics, small

from rllib_lite import load_config
from rllib_lite.data import Batch
from rllib_lite.errors import CapacityError
from rllib_lite.flows import train
from rllib_lite.pipeline.run import Run

pytestmark = pytest.mark.usefixtures("prefect", "ray_cluster")
ON_RAY = ("rollout.workers=1", "learner.workers=1", "learner.device=cpu")


def test_ray_workers_reach_the_same_weights_and_the_callers_ray_is_left_as_it_was(tmp_path):
    # Registered in this process only, as in a user's script.
    gym.register("Local-v0", "toy_envs:CartPoleEnv", max_episode_steps=30)
    here = train(small("env.id=Local-v0"), tmp_path / "here")
    there = train(small("env.id=Local-v0", *ON_RAY), tmp_path / "there")
    assert (there["weights_digest"], there["eval_return"]) == (
        here["weights_digest"],
        here["eval_return"],
    )
    assert ray.is_initialized()
    eventually(lambda: ray.available_resources().get("CPU") == 8)


@pytest.mark.slow
def test_uneven_collectors_make_one_batch_with_a_users_recurrent_model(tmp_path):
    model = ("model.id=custom_models:Remembering", "model.kwargs.cells=128")
    one_update = ("algorithm.epochs=1", "algorithm.minibatch_size=999")
    config = small(
        "rollout.workers=2", "rollout.envs=5", "env.id=toy_envs:Anything", *model, *one_update
    )
    assert train(config, tmp_path)["env_steps"] == 6 * 5 * 24
    batch = Batch.read(tmp_path / "rollouts/000006.arrow")
    assert set((batch.rows["episode_id"] % 5).tolist()) == {0, 1, 2, 3, 4}
    assert len(batch.rows["seed"].unique()) == len(batch)
    # The ratio is 1 at each later update, so both collectors had every weight of the one before.
    assert max(line["approx_kl"] for line in metrics(tmp_path)[1:]) < 1e-9
    assert all(line["grad_norm"] > 0 for line in metrics(tmp_path))
    with safetensors.safe_open(tmp_path / "checkpoints/000006/state.safetensors", "pt") as file:
        assert file.get_tensor("policy.model.core.lstm.weight_hh_l0").shape == (512, 128)


def test_more_workers_than_the_cluster_holds(tmp_path):
    with pytest.raises(
        CapacityError, match=r"asked for 9 CPUs.*have 8 CPUs. Lower rollout.workers"
    ):
        train(small("rollout.workers=9", "rollout.envs=9", "faults.retries=0"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-grpo"])
def test_overlap_is_one_version_behind_and_does_not_depend_on_timing(tmp_path, monkeypatch, recipe):
    overlap = ("rollout.overlap=true", "learner.threads=1", "storage.keep_checkpoints=1")
    # Or the first batch would be stale too, since it sets the statistics before its own update.
    overlap += ("model.normalize_observations=false",)
    in_turn = train(small(*overlap, recipe=recipe), tmp_path / "in turn")
    config = small(*overlap, *ON_RAY, recipe=recipe)
    commit = Run.commit
    ahead = []

    def commit_or_die(run, outcome, evaluation):
        iteration = outcome.collected[0].iteration
        if iteration < 6:
            ahead.append(iteration)
            # The next batch is under way before this commit.
            collectors = run.workers.collectors
            assert collectors._early_call.checkpoint.next_iteration == iteration + 1
            collectors.wait_for_early()
        if ahead == [1, 2, 3]:
            raise RuntimeError("the flow dies with a batch under way")
        commit(run, outcome, evaluation)

    monkeypatch.setattr(Run, "commit", commit_or_die)
    with pytest.raises(RuntimeError, match="the flow dies"):
        train(load_config(config, "faults.retries=0"), tmp_path / "run")
    assert train(config, tmp_path / "run")["weights_digest"] == in_turn["weights_digest"]
    batches = map(Batch.read, sorted(tmp_path.glob("run/rollouts/*")))
    assert [b.rows["policy_version"].unique().item() for b in batches] == [0, 0, 1, 2, 3, 4]
    stale = [line["staleness"] > 1e-9 for line in metrics(tmp_path / "run")]
    assert stale == [False, *[True] * 5]
