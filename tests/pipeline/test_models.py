"""Users' models, recurrent ones and DYNA, from config to stored run."""

import json

import gymnasium as gym
import onnxruntime
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from below_flow import evaluate, train, train_to
from PIL import Image
from runs import cli, metrics, small

from rllib_lite import load_policy
from rllib_lite.data import Batch
from rllib_lite.errors import InputError

OWN = ("model.id=custom_models:Remembering", "model.kwargs.cells=128")
DYNA = ("dynamics.rollouts=10", "dynamics.horizon=3", "dynamics.max_epochs=2")


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("recurrent")
    train(small(*OWN), run_dir)
    return run_dir


def test_a_loaded_policy_plays_the_evaluation_and_its_video(recurrent):
    evaluation, policy = evaluate(recurrent, episodes=3, video=True), load_policy(recurrent)
    rows, env = pq.read_table(evaluation["results"]).to_pylist(), gym.make("CartPole-v1")
    for row in rows:
        (obs, _), steps, over = env.reset(seed=row["seed"]), 0, False
        policy.reset()
        while not over:
            obs, _, *ends, _ = env.step(policy.act(obs))
            steps, over = steps + 1, any(ends)
        assert steps == row["length"]
    with Image.open(evaluation["video"]) as gif:  # Equal frames in a row are merged.
        assert rows[0]["length"] / 2 < gif.n_frames <= rows[0]["length"] + 1


def test_an_environment_that_cannot_render_is_not_filmed(tmp_path):
    train(small("env.id=toy_envs:Counter", "iterations=1"), tmp_path)
    with pytest.raises(InputError, match="toy_envs:Counter cannot be filmed"):
        evaluate(tmp_path, video=True)


@pytest.mark.slow
def test_the_export_command(recurrent, tmp_path):
    done = cli("export", recurrent, tmp_path / "policy.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert "state_in.1: float32 [batch, 128]" in done.stdout
    outputs = onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_outputs()
    assert [one.name for one in outputs] == ["action", "state_out.0", "state_out.1"]
    refused = cli("export", recurrent, tmp_path / "policy.pkl", "--json")
    assert "give .onnx, or .pt2" in json.loads(refused.stdout)["error"]


def test_a_model_that_draws_random_numbers_is_repeatable(tmp_path):
    config = small("model.id=toy_models:Noisy", "iterations=2")
    one, other = (train(config, tmp_path / name) for name in "ab")
    assert (one["weights_digest"], one["eval_return"]) == (
        other["weights_digest"],
        other["eval_return"],
    )


def test_imagined_steps_stay_apart_from_real_ones(tmp_path, caplog):
    config = small(*DYNA, recipe="pendulum-dyna")
    summary = train(config, tmp_path / "a")
    real = ds.dataset(tmp_path / "a/rollouts", format="arrow").to_table(["reward"])["reward"]
    assert summary["env_steps"] == len(real.combine_chunks().flatten()) == 6 * 4 * 24
    first, *later = (line["imagined_steps"] for line in metrics(tmp_path / "a"))
    assert 25 <= first <= 30  # A model that has hardly learned draws a termination now and then.
    assert later == [30] * 5
    assert Batch.read(tmp_path / "a/imagined/000006.arrow").lengths.tolist() == [3] * 10

    # Fitting reads every batch again, and the first weights can still play the oldest.
    train_to(5, config, tmp_path / "b")
    (tmp_path / "b/rollouts/000001.arrow").unlink()
    assert train(config, tmp_path / "b")["weights_digest"] == summary["weights_digest"]
    assert "000001.arrow is missing. It has been collected again" in caplog.text
    train_to(5, config, tmp_path / "c")
    (tmp_path / "c/rollouts/000002.arrow").unlink()
    assert train(config, tmp_path / "c")["status"] == "finished"
    assert "without the steps of the iterations up to 2" in caplog.text


def test_learning_the_dynamics_alone_leaves_the_policy(tmp_path):
    train(small(*DYNA, "rollout.steps=60", recipe="cartpole-dyna"), tmp_path)
    first, *_, last = metrics(tmp_path)
    assert (last["updates"], "imagined_steps" in last) == (0, False)
    for name in ("dynamics_train_loss", "dynamics_validation_loss"):
        assert last[name] < first[name]
    policy, (obs, _) = load_policy(tmp_path), gym.make("CartPole-v1").reset(seed=0)
    assert policy.act(obs) in (0, 1)
    left, right = (policy.dynamics_model.predict_delta(obs, action)[1] for action in (0, 1))
    assert left < 0 < right


def test_the_loaded_policy_repeats_the_final_evaluation(tmp_path):
    train(small("env.id=Pendulum-v1"), tmp_path)
    policy, env = load_policy(tmp_path), gym.make("Pendulum-v1")
    episode = pq.read_table(tmp_path / "evaluations/000006-3-episodes.parquet").to_pylist()[1]
    obs, total = env.reset(seed=episode["seed"])[0], 0
    for _ in range(episode["length"]):
        obs, reward, *_ = env.step(policy.act(obs))
        total += reward
    assert total == pytest.approx(episode["return"], rel=1e-3)
