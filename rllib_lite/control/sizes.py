"""The least memory that a control policy and its batches take, worked out without torch."""

import math
import reprlib
from collections.abc import Sequence
from itertools import pairwise

from gymnasium import spaces

from rllib_lite.agents.base import WEIGHT_BYTES, Sizes, Traits
from rllib_lite.base.spaces import Leaf, SpaceTree, option_counts
from rllib_lite.config import Config

_LANE_BYTES = 2048
_STEP_BYTES = 32
"""Action, reward, log-probability, entropy, value and advantage."""
_BATCH_COPIES = 2
"""A collector's and the learner's."""


def control_sizes(config: Config, traits: Traits) -> Sizes:
    rollout, model = config.rollout, config.model
    unknown = spaces.Discrete(1)  # The environment could not be made in this process.
    leaves = SpaceTree(
        unknown if traits.observation_space is None else traits.observation_space
    ).leaves
    actions = SpaceTree(unknown if traits.action_space is None else traits.action_space)
    outputs = sum(map(_width, actions.leaves))
    step = _STEP_BYTES + 4 * outputs
    step += sum(math.prod(leaf.space.shape) * leaf.space.dtype.itemsize for leaf in leaves)
    sizes = {}
    if rollout.mode == "steps":
        names = f"rollout.envs is {rollout.envs:,} and rollout.steps is {rollout.steps:,}"
        sizes[names] = rollout.envs * (_LANE_BYTES + _BATCH_COPIES * rollout.steps * step)
    images = [leaf for leaf in leaves if model.channels and len(leaf.space.shape) == 3]
    inputs = sum(_width(leaf) for leaf in leaves if not any(leaf is one for one in images)) or 1
    sizes |= _critic_sizes(config, inputs)
    if model.id:
        return sizes
    sizes |= _activation_sizes(config, "model.hidden", model.hidden)
    networks = WEIGHT_BYTES * (1 + config.algorithm.has_critic)
    if images:
        weights = 9 * _weights([1, *model.channels]) + 128 * model.channels[-1]
        sizes[f"model.channels is {list(model.channels)}"] = WEIGHT_BYTES * weights
    if model.memory:
        cells = model.memory_size
        sizes[f"model.memory_size is {cells:,}"] = networks * 3 * cells * (inputs + cells)
        inputs = cells
    names = f"model.hidden is {_listed(model.hidden)}"
    names += f", between {inputs:,} inputs and {outputs:,} outputs"
    sizes[names] = (
        networks * _weights([inputs, *model.hidden])
        + WEIGHT_BYTES * outputs * (inputs, *model.hidden)[-1]
    )
    return sizes


def _critic_sizes(config: Config, inputs: int) -> Sizes:
    """The memory of the networks that an algorithm has beside the policy."""
    sizes = {}
    for name, (count, hidden) in config.algorithm.critic_layers().items():
        weights = count * _weights([inputs, *hidden, 1])
        sizes[f"algorithm.{name} is {_listed(hidden)}"] = weights * WEIGHT_BYTES
        sizes |= _activation_sizes(config, f"algorithm.{name}", hidden)
    return sizes


def _activation_sizes(config: Config, setting: str, hidden: Sequence[int]) -> Sizes:
    """What one update keeps of the `hidden` layers' outputs, for its backward pass."""
    steps = config.learner.micro_batch_size or config.algorithm.steps_per_update or 1
    if not config.algorithm.draws_single_steps:
        # A minibatch is no larger than the batch, and a group's episodes have a step at least.
        rollout = config.rollout
        per_batch = rollout.envs * rollout.steps
        if rollout.mode == "groups":
            per_batch = rollout.groups * rollout.group_size
        steps = min(steps, per_batch)
    names = f"{setting} is {_listed(hidden)} and an update takes {steps:,} steps"
    return {names: 4 * steps * sum(hidden)}


def _listed(widths: Sequence[int]) -> str:
    return reprlib.repr(list(widths))


def _width(leaf: Leaf) -> int:
    """How many numbers stand for `leaf` in a network. A choice has one for each option."""
    space = leaf.space
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return sum(option_counts(space))
    return math.prod(space.shape)


def _weights(widths: list[int]) -> int:
    return sum(before * after for before, after in pairwise(widths))
