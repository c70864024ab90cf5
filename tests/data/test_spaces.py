"""Any observation space goes from an environment through Arrow into an update."""

from functools import partial

import numpy as np
from builders import assert_same_batch, collector_for, config_for, trainer_for
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st
from toy_envs import NESTED, Anything

from rllib_lite.base.spaces import SpaceTree, space_from_json, space_to_json
from rllib_lite.data import Batch
from rllib_lite.envs.factory import EnvFactory

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, bool])
LEAVES = st.one_of(
    st.builds(spaces.Box, st.just(0), st.just(1), SHAPES, DTYPES),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | st.just([2, 2])),
)
KEYS = st.sampled_from(["a", "b", "a.b", "0", "é x", "keys"])
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=5,
)


@given(SPACES)
@example(NESTED)
def test_shapes_dtypes_and_values_survive(tmp_path_factory, space):
    config = config_for("toy_envs:Anything", "rollout.envs=2", "rollout.steps=6")
    factory = EnvFactory(config.env, partial(Anything, observation_space=space))
    collector = collector_for(config, factory=factory)
    path = tmp_path_factory.mktemp("a") / "a"
    collected = collector.collect(1, 0)
    collected.write(path)
    batch = Batch.read(path)
    assert_same_batch(batch, collected)

    first, _ = factory.make().reset(seed=int(batch.rows["seed"][0]))
    for leaf in SpaceTree(space).leaves:
        stored = batch.steps[leaf.key("obs")].numpy()
        assert (stored.shape, stored.dtype) == ((12, *leaf.space.shape), leaf.space.dtype)
        np.testing.assert_equal(stored[0], leaf.pick(first))
    assert np.isfinite(trainer_for(config, collector.player.policy).update(batch, 1)["loss"])
    assert space_from_json(space_to_json(space)) == space
