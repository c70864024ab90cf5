"""Exported policies, run by ONNX Runtime and by torch, against `Policy.act`."""

import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from builders import collector_for, config_for

from rllib_lite.control.exporting import export_policy
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError

CASES = {
    "feed-forward": ("CartPole-v1",),
    "bounded": ("Pendulum-v1", "env.max_episode_steps=30"),
    "nested": ("toy_envs:Anything", "env.kwargs.actions=multi-discrete"),
    "lstm": ("CartPole-v1", "model.memory=lstm"),
    "nested gru": ("toy_envs:Anything", "env.kwargs.actions=multi-binary", "model.memory=gru"),
    "own": (
        "toy_envs:Anything",
        "env.kwargs.actions=integer-box",
        "model.id=custom_models:Remembering",
    ),
}


def runner(content, ending):
    """A function from a list of inputs to a list of outputs, and the file's own description."""
    if ending == ".onnx":
        session = onnxruntime.InferenceSession(content)
        facts = json.loads(session.get_modelmeta().custom_metadata_map["rllib_lite"])
        names = [description["name"] for description in facts["inputs"]]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True))), facts
    extra = {"rllib_lite": ""}
    program = torch.export.load(io.BytesIO(content), extra_files=extra).module()
    facts = json.loads(extra["rllib_lite"])
    return lambda inputs: [t.numpy() for t in program(*map(torch.tensor, inputs))], facts


@pytest.mark.parametrize(
    ("case", "ending"), [*((case, ".onnx") for case in CASES), ("bounded", ".pt2"), ("own", ".pt2")]
)
def test_an_exported_policy_acts_alike_over_whole_episodes(case, ending):
    config = config_for(*CASES[case], "model.normalize_observations=true", "rollout.steps=9")
    collector = collector_for(config)
    env = EnvFactory.find(config.env).make()
    policy = collector.player.policy
    steps = collector.collect(1, 0).steps
    policy.observe([steps[leaf.key("obs")] for leaf in policy.tree.leaves])
    rng = torch.Generator().manual_seed(0)
    for name, parameter in policy.named_parameters():  # So that the action depends on the inputs.
        parameter.data.normal_(0, 0.03 if "bias" in name else 0.3, generator=rng)
    run, facts = runner(export_policy(policy, ending)[0], ending)

    seen = set()
    for seed, batch in enumerate([1, 2, 5] * 2):
        obs, _ = env.reset(seed=seed)
        over = False
        state = [np.array([part] * batch, np.float32) for part in facts["initial_state"]]
        policy.reset()
        while not over:
            leaves = [np.array([leaf] * batch) for leaf in policy.tree.flatten(obs)]
            actions, *state = run(leaves + state)
            assert actions.dtype == env.action_space.dtype
            action = policy.act(obs)
            np.testing.assert_allclose(actions[-1], action, atol=1e-4)
            obs, _, terminated, truncated, _ = env.step(action)
            over = terminated or truncated
            seen.add(str(action))
    assert len(seen) > 1


def test_a_model_that_cannot_be_exported_is_explained():
    policy = collector_for(config_for("CartPole-v1")).player.policy
    policy.model.forward = lambda obs, state: (obs[:, :2] if obs.sum() > 0 else -obs[:, :2], [])
    with pytest.raises(InputError, match="torch cannot export this model"):
        export_policy(policy, ".pt2")
