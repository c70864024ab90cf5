"""Built-in networks and users' models: that they train, and that a broken one is refused."""

import copy
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import collector_for, config_for, trainer_for
from gymnasium import spaces
from toy_envs import Spot
from toy_models import Composed

from rllib_lite.agents.base import Traits
from rllib_lite.config.loading import with_defaults
from rllib_lite.envs import no_velocity
from rllib_lite.errors import InputError
from rllib_lite.pipeline.opening import open_run
from rllib_lite.policies import ConvNet, Encoder
from rllib_lite.workers.agents import agent_for


def test_a_model_joins_its_own_layer_with_a_built_in_net():
    model = Composed(spaces.Box(-1, 1, (3,)), spaces.Discrete(5), 5)
    outputs, state = model(torch.ones(1, 3), [])
    assert (outputs.shape, outputs.dtype, state) == ((1, 5), torch.float32, [])
    assert {name: tuple(tensor.shape) for name, tensor in model.named_parameters()} == {
        "own.weight": (2, 3),
        "own.bias": (2,),
        "net.actor.0.weight": (3, 3),
        "net.actor.0.bias": (3,),
        "net.critic.0.weight": (1, 3),
        "net.critic.0.bias": (1,),
    }


@pytest.mark.parametrize(
    ("env", "setting"),
    [
        ("CartPole-v1", "model.id=custom_models:Shortcut"),
        ("toy_envs:Anything", "model.id=custom_models:Remembering"),
        ("toy_envs:Anything", "model.memory=gru"),
    ],
)
def test_every_nested_parameter_is_trained(env, setting):
    config = config_for(env, setting, "rollout.steps=8")
    collector = collector_for(config)
    before = collector.player.policy
    learner = trainer_for(config, copy.deepcopy(before))
    learner.update(collector.collect(1, 0), 1)
    for name, parameter in before.named_parameters():
        assert not torch.equal(learner.state()[f"policy.{name}"], parameter), name


@pytest.mark.parametrize("shape", [(9, 11, 3), (4, 84, 84), (10, 10, 1)])
def test_an_image_goes_through_the_cnn_whatever_axes_lead(shape):
    encoder = Encoder(spaces.Dict(image=spaces.Box(0, 255, shape, np.uint8), x=spaces.Discrete(2)))
    obs = {"image": torch.randint(256, (2, 3, *shape)).byte(), "x": torch.ones(2, 3).long()}
    assert isinstance(encoder.parts[0], ConvNet)
    assert encoder(obs).shape == (2, 3, 130)
    alone = encoder({name: values[1, 2:] for name, values in obs.items()})
    torch.testing.assert_close(alone[0], encoder(obs)[1, 2])


def test_a_cnn_learns_where_the_square_is():
    settings = ("rollout.envs=64", "rollout.steps=2", "algorithm.minibatch_size=64")
    config = config_for("toy_envs:Spot", *settings)
    config = with_defaults(
        config, agent_for(config).checks.defaults(Traits(Spot().observation_space))
    )
    collector = collector_for(config)
    policy = collector.player.policy
    learner = trainer_for(config, policy)
    env = Spot()

    def accuracy():
        return np.mean([env.step(policy.act(env.reset(seed=2**30 + n)[0]))[1] for n in range(200)])

    assert isinstance(policy.model.encoder.parts[0], ConvNet)
    assert accuracy() < 0.5
    for iteration in range(1, 26):
        learner.update(collector.collect(iteration, iteration), iteration)
    assert accuracy() > 0.95


def test_a_model_may_change_its_inputs():
    standing_still = ("algorithm.learning_rate=1e-12", "algorithm.minibatch_size=9999")
    config = config_for(
        "CartPole-v1",
        "model.id=toy_models:InPlace",
        "model.normalize_observations=false",
        *standing_still,
    )
    collector = collector_for(config)
    metrics = trainer_for(config, collector.player.policy).update(collector.collect(1, 0), 1)
    assert metrics["updates"] > 1
    assert metrics["approx_kl"] < 1e-10


CRITIC_FREE = ("rollout.mode=groups", "algorithm.estimator=grpo")


def wrong(how):
    return "CartPole-v1", "model.id=toy_models:Wrong", f"model.kwargs.how={how}"


def showing(space, obs):
    return "toy_envs:Shows", f"env.kwargs={{space: {space}, obs: {obs}}}"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (wrong("bare"), "obs is float32 (1, 4), gave float32 (1, 2); give (outputs, state)"),
        (wrong("narrow"), "gave the outputs float32 (1, 1); give float32 (1, 2)"),
        (wrong("double"), "gave the outputs float64 (1, 2); give float32 (1, 2)"),
        (wrong("squeezed"), "gave the outputs float32 (2,); give float32 (1, 2)"),
        (wrong("nan"), "gave the outputs NaN"),
        (
            wrong("stateful"),
            "gave the state [float32 (1, 2)]; by its initial_state() that should be []",
        ),
        (wrong("column"), "value_function() gave float32 (1, 1); give float32 (1,)"),
        (wrong("half"), "actor.0.weight is lazy or not float32"),
        (wrong("raises"), "obs @ torch.eye(3)"),
        (wrong("x")[:2], "missing 1 required keyword-only argument: 'how'"),
        (("CartPole-v1", "model.id=toy_models:Valueless"), "it has no value_function()"),
        (("CartPole-v1", "model.id=toy_models:LayersFirst"), "[float32 (1, 1, 2)]; by its"),
        (
            ("CartPole-v1", "model.id=toy_models:Forgetful", *CRITIC_FREE),
            "7 steps at once and one by one give outputs that differ",
        ),
        (("CartPole-v1", "model.id=toy_models:Wrog"), "Did you mean Wrong?"),
        (("CartPole-v1", "model.id=a:B", "model.memory=gru"), "model.memory shapes the built-in"),
        (("toy_envs:Broken", "env.kwargs.how=old-api"), "return (obs, reward, terminated"),
        (("toy_envs:Broken", "env.kwargs.how=shape"), "obs is of shape () and dtype float64"),
        (showing("bytes", [0.5, 1]), "obs is [0.5 1. ], of dtype float64, but observation_space"),
        (showing("choice", 3), "obs is 3, but observation_space says Discrete(3)"),
        (("FrozenLake-v1", "dynamics={}"), "dynamics predict the change of a Box of floats"),
    ],
)
def test_a_trial_refuses_before_anything_starts(tmp_path, settings, message):
    with (
        pytest.raises(InputError, match=re.escape(message)),
        open_run(config_for(*settings), tmp_path / "run"),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_hiding_the_velocities():
    hidden, _ = no_velocity.cartpole().reset(seed=1)
    position, _, angle, _ = gym.make("CartPole-v1").reset(seed=1)[0]
    assert hidden.tolist() == [position, angle]
