"""Every space that docs/concepts.md lists, in random nestings, dtypes and bounds."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from below_flow import train
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import small

from rllib_lite import load_policy
from rllib_lite.base.spaces import SpaceTree
from rllib_lite.control.exporting import export_policy
from rllib_lite.policies.distributions import Gaussian

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (8, 8, 1)])
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from(["float16", "float32", "float64", "bool", *INTEGERS])))
    shape = draw(SHAPES)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    low = draw(st.integers(0 if dtype.kind == "u" else -50, 50))
    high = low + draw(st.integers(0, 60)) + np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3
    if dtype.kind == "f":
        unit = draw(st.sampled_from([0.01, 1, 100]))
        # Each bound is open in a third of the cases.
        low = draw(st.sampled_from([low * unit, low * unit, -np.inf]))
        high = draw(st.sampled_from([high * unit, high * unit, np.inf]))
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


COUNTS = st.integers(1, 4)
STARTS = st.integers(-3, 3)
LEAVES = st.one_of(
    boxes(),
    boxes(),
    st.builds(spaces.Discrete, COUNTS, start=STARTS, dtype=st.sampled_from([np.int64, np.int8])),
    st.builds(
        lambda counts, start, dtype: spaces.MultiDiscrete(
            counts, dtype, start=np.full(np.shape(counts), start)
        ),
        st.sampled_from([[2], [3, 2], [[2, 3], [1, 4]]]),
        st.integers(0, 3),
        st.sampled_from([np.int64, np.int32, np.uint8]),
    ),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
ACTIONS = LEAVES | st.builds(
    lambda a, b, c: spaces.Dict(z=a, both=spaces.Tuple([b, c])), LEAVES, LEAVES, LEAVES
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b.c", "0", "keys"]), inner, min_size=1).map(
            spaces.Dict
        )
    ),
    max_leaves=4,
)


def contains(space, action):
    for leaf in SpaceTree(space).leaves:
        value = leaf.pick(action)
        dtype = getattr(value, "dtype", leaf.space.dtype)
        if not leaf.space.contains(np.asarray(value, dtype)):
            return False
    return True


class Sampled(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space = copy.deepcopy(observations)
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 3
        return self.observation_space.sample(), {}

    def step(self, action):
        assert contains(self.action_space, action)
        first = SpaceTree(self.action_space).flatten(action)[0]
        self.left -= 1
        return self.observation_space.sample(), float(np.sum(first) > 0), not self.left, False, {}


@settings(max_examples=8)
@given(TREES, ACTIONS, st.booleans())
def test_it_trains_acts_within_its_space_and_exports_alike(
    tmp_path_factory, observations, actions, normalize
):
    folder = tmp_path_factory.mktemp("run")
    gym.register("Sampled-v0", lambda: Sampled(observations, actions))
    try:
        config = small(
            "env.id=Sampled-v0",
            f"model.normalize_observations={normalize}",
            "model.hidden=[8]",
            "iterations=1",
            "rollout.steps=6",
            "algorithm.learning_rate=0.05",
        )
        assert train(config, folder)["status"] == "finished"
    finally:
        del gym.registry["Sampled-v0"]
    policy = load_policy(folder)
    content, _ = export_policy(load_policy(folder), ".pt2")
    program = torch.export.load(io.BytesIO(content)).module()
    observations.seed(0)
    samples = [observations.sample() for _ in range(4)]
    leaves_by_sample = [policy.tree.flatten(obs) for obs in samples]
    inputs = [torch.from_numpy(np.stack(leaf)) for leaf in zip(*leaves_by_sample, strict=True)]
    outputs = program(*inputs)
    assert all(len(output) == len(samples) for output in outputs)
    tree = SpaceTree(actions)
    for row, obs in enumerate(samples):
        exported_leaves = [output.numpy()[row] for output in outputs]
        assert contains(actions, tree.unflatten(exported_leaves))
        assert contains(actions, policy.act(obs, deterministic=False))
        for expected, exported in zip(tree.flatten(policy.act(obs)), exported_leaves, strict=True):
            np.testing.assert_allclose(np.float64(expected), np.float64(exported), 2e-3, 1e-4)


@pytest.mark.parametrize(
    ("low", "high", "actions"),
    [
        (16, 28, [16, 22, 28]),
        (5, np.inf, [5, 6, 7]),
        (-np.inf, -5, [-7, -6, -5]),
        (-np.inf, np.inf, [-1, 0, 1]),
        (-3.4e38, 3.4e38, [-1, 0, 1]),
    ],
)
def test_the_outputs_minus_one_to_one_span_the_bounds(low, high, actions):
    gaussian = Gaussian(spaces.Box(low, high, ()), 0)
    outputs = torch.tensor([[-1.0], [0], [1]])
    assert gaussian.choose(outputs.numpy()).tolist() == actions
    assert gaussian.greedy(outputs)[:, 0].tolist() == actions
    log_probs, _ = gaussian.assess(outputs * 0, torch.tensor(actions).float())
    # The standard deviation is 1 where nothing is scaled, and otherwise a half.
    edge, middle = (-1.41894, -0.91894) if actions[1] == 0 else (-2.22579, -0.22579)
    assert log_probs.tolist() == pytest.approx([edge, middle, edge], 1e-5)
