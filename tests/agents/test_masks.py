"""Action masks in collecting, training, acting and exported policies."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from below_flow import retrain, train, train_to
from gymnasium import spaces
from runs import metrics, small
from simulators import Doors

from rllib_lite import load_policy
from rllib_lite.base.masks import flat_mask
from rllib_lite.control.exporting import export_policy
from rllib_lite.data import Batch
from rllib_lite.errors import InputError


def doors(*overrides, **kwargs):
    env_kwargs = [f"env.kwargs.{name}={value}" for name, value in kwargs.items()]
    return small(
        "env.id=simulators:Doors", "env.action_mask=true", "iterations=2", *env_kwargs, *overrides
    )


@pytest.mark.parametrize(
    ("where", "rooms", "overrides"),
    [
        ("info", 0, []),
        ("info", 2, ["model.memory=gru"]),
        ("method", 2, ["rollout.mode=groups", "algorithm.estimator=grpo"]),
        ("obs", 0, []),
    ],
)
def test_a_mask_holds_everywhere(tmp_path, where, rooms, overrides):
    """The environment raises on a door that is shut."""
    one_update = ("algorithm.epochs=1", "algorithm.minibatch_size=999")
    config = doors(
        *overrides, *one_update, "model.normalize_observations=false", where=where, rooms=rooms
    )
    train_to(1, config, tmp_path / "run")
    assert (
        train(config, tmp_path / "run")["weights_digest"]
        == train(config, tmp_path / "b")["weights_digest"]
    )
    first = metrics(tmp_path / "run")[0]
    assert first["approx_kl"] < 1e-9  # The update sees the policy that collected.
    assert first["entropy"] == pytest.approx((rooms or 1) * np.log(2), abs=0.01)
    steps = Batch.read(tmp_path / "run/rollouts/000001.arrow").steps
    first_action = 0 if rooms else 1
    taken = steps["action"].reshape(len(steps), -1)[:, :1] - first_action
    assert steps["action_mask"].gather(1, taken).all()

    env = Doors(where, rooms)
    policy = load_policy(tmp_path / "run")
    content, facts = export_policy(load_policy(tmp_path / "run"), ".pt2")
    program = torch.export.load(io.BytesIO(content)).module()
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        mask = np.concatenate(env.open)
        keywords = {} if where == "obs" else {"action_mask": mask}
        policy.reset()
        action = policy.act(obs, **keywords)
        state = [np.float32(part) for part in facts["initial_state"]]
        inputs = [*policy.tree.flatten(obs), *keywords.values(), *state]
        batch_of_one = [torch.tensor(array[None]) for array in inputs]
        exported_actions = program(*batch_of_one)[0]
        assert np.array_equal(exported_actions[0], action)
        env.step(policy.act(obs, deterministic=False, **keywords))


def test_it_learns_the_best_legal_action_and_onnx_agrees(tmp_path):
    assert (
        train(doors("iterations=15", "algorithm.learning_rate=0.02"), tmp_path)["eval_return"] == 5
    )
    session = onnxruntime.InferenceSession(export_policy(load_policy(tmp_path), ".onnx")[0])
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0]], bool)
    obs = np.zeros((2, 1), np.float32)
    assert session.run(None, {"obs": obs, "action_mask": masks})[0].tolist() == [2, 3]
    assert load_policy(tmp_path).act(obs, action_mask=masks).tolist() == [2, 3]
    with pytest.raises(InputError, match=r"call act\(obs, action_mask="):
        load_policy(tmp_path).act(obs)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (doors(shut_at=2), r"no legal action.*step 2 of the episode with seed 0"),
        (doors(shut_at=0, rooms=2), "no legal action for its entry 1"),
        (doors(where="nowhere"), "gave no action mask; put one in"),
        (doors(given=[0, 1, 2, 3]), "a true or false for each of the 4 options"),
        (doors(given=[1, 1]), "a true or false for each of the 4 options"),
        (small("env.action_mask=true", recipe="pendulum-ppo"), "for Discrete and MultiDiscrete"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        train(config, tmp_path)


def test_a_batch_of_masks_keeps_its_rows():
    space = spaces.MultiDiscrete([2, 2])
    by_row = [([1, 0], [0, 1]), ([1, 1], [1, 0])]
    by_entry = tuple(np.array(entry) for entry in zip(*by_row, strict=True))
    for masks in (by_row, by_entry):
        assert flat_mask(masks, space, (2,)).tolist() == [[1, 0, 0, 1], [1, 1, 1, 0]]
    with pytest.raises(ValueError, match="a true or false for each"):
        flat_mask(np.ones((4, 2)), space, (2,))


def test_a_job_can_take_up_masks(tmp_path):
    taxi = ("env.id=Taxi-v4", "iterations=1", "env.max_episode_steps=5")
    retrain(small(*taxi), tmp_path)
    assert (
        retrain(small(*taxi, "env.action_mask=true"), tmp_path)["verdict"]["champion_return"] == -5
    )
