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
        low, high = (
            draw(st.sampled_from([b * unit, b * unit, end]))
            for b, end in ((low, -np.inf), (high, np.inf))
        )
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype.type)


COUNTS, STARTS = st.integers(1, 4), st.integers(-3, 3)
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
    leaves = [(leaf.space, leaf.pick(action)) for leaf in SpaceTree(space).leaves]
    return all(own.contains(np.asarray(x, getattr(x, "dtype", own.dtype))) for own, x in leaves)


class Sampled(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.left = 3
        return self.observation_space.sample(), {}

    def step(self, action):
        assert contains(self.action_space, action)
        first = SpaceTree(self.action_space).flatten(action)[0]
        self.left -= 1
        return self.observation_space.sample(), float(np.sum(first) > 0), not self.left, False, {}


@settings(max_examples=15)
@given(TREES, ACTIONS, st.booleans())
def test_it_trains_acts_within_its_space_and_exports_alike(
    tmp_path_factory, observations, actions, normalize
):
    folder = tmp_path_factory.mktemp("run")
    gym.register("Sampled-v0", lambda: Sampled(observations, actions))
    try:
        given = (
            "env.id=Sampled-v0",
            f"model.normalize_observations={normalize}",
            "model.hidden=[8]",
        )
        config = small(*given, "iterations=1", "rollout.steps=6", "algorithm.learning_rate=0.05")
        assert train(config, folder)["status"] == "finished"
    finally:
        del gym.registry["Sampled-v0"]
    policy = load_policy(folder)
    program = torch.export.load(io.BytesIO(export_policy(load_policy(folder), ".pt2")[0])).module()
    observations.seed(0)
    samples = [observations.sample() for _ in range(4)]
    leaves = zip(*map(policy.tree.flatten, samples), strict=True)
    exported = program(*(torch.from_numpy(np.stack(own)) for own in leaves))
    tree = SpaceTree(actions)
    for obs, *theirs in zip(samples, *(own.numpy() for own in exported), strict=True):
        assert contains(actions, tree.unflatten(theirs))
        assert contains(actions, policy.act(obs, deterministic=False))
        for ours, other in zip(tree.flatten(policy.act(obs)), theirs, strict=True):
            np.testing.assert_allclose(np.float64(ours), np.float64(other), 2e-3, 1e-4)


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
    gaussian, outputs = Gaussian(spaces.Box(low, high, ()), 0), torch.tensor([[-1.0], [0], [1]])
    assert gaussian.choose(outputs.numpy()).tolist() == actions
    assert gaussian.greedy(outputs)[:, 0].tolist() == actions
    log_probs, _ = gaussian.assess(outputs * 0, torch.tensor(actions).float())
    # At a spread of 1 where nothing is scaled, and else of a half.
    edge, middle = (-1.41894, -0.91894) if actions[1] == 0 else (-2.22579, -0.22579)
    assert log_probs.tolist() == pytest.approx([edge, middle, edge], 1e-5)
