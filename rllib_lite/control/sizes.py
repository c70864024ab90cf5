"""The least memory that a control policy and its batches take, worked out without torch.

These are lower bounds, by which settings that cannot fit are refused before a run starts. Each
size is keyed by a phrase that names the settings behind it, for the message.
"""

import math
import reprlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gymnasium import spaces

from rllib_lite.agents.base import WEIGHT_BYTES, Sizes, Traits
from rllib_lite.base.spaces import Leaf, SpaceTree, option_counts
from rllib_lite.config import Config

_SLOT_BYTES = 2048
"""The least that one environment slot takes."""
_STEP_BYTES = 32
"""A step's action, reward, log-probability, entropy, value and advantage."""
_BATCH_COPIES = 2
"""A batch is in memory twice: on a collector and on the learner."""
_FLOAT_BYTES = 4
_CNN_KERNEL_WEIGHTS = 3 * 3
"""The smallest kernel that `ConvNet` has."""
_CNN_FEATURES = 128
"""The outputs of the dense layer that ends a `ConvNet`."""
_CORE_GATES = 3
"""A GRU has three blocks of weights, and an LSTM has one more."""


def control_sizes(config: Config, traits: Traits) -> Sizes:
    """The bytes that the batch and each network take at least, by the settings that decide them."""
    return batch_sizes(config, traits) | network_sizes(config, traits)


def network_sizes(config: Config, traits: Traits) -> Sizes:
    """The memory of the policy and of any other networks, with what an update keeps of them."""
    has_cnn = False
    inputs = 0
    for leaf in _leaves(traits.observation_space):
        if config.model.channels and len(leaf.space.shape) == 3:
            has_cnn = True
        else:
            inputs += _width(leaf)
    inputs = max(inputs, 1)

    sizes = _critic_sizes(config, inputs)
    if not config.model.id:  # Nothing is known of a user's model.
        sizes |= _activation_sizes(config, "model.hidden", config.model.hidden)
        sizes |= _policy_sizes(config, inputs, _outputs(traits), has_cnn)
    return sizes


def _leaves(space: spaces.Space[Any] | None) -> Sequence[Leaf]:
    if space is None:  # The environment could not be made in this process.
        space = spaces.Discrete(1)
    return SpaceTree(space).leaves


def _outputs(traits: Traits) -> int:
    return sum(_width(leaf) for leaf in _leaves(traits.action_space))


def batch_sizes(config: Config, traits: Traits) -> Sizes:
    """The memory of the environments and their steps, if a batch has a fixed number of those."""
    rollout = config.rollout
    if rollout.mode != "steps":
        return {}
    obs_leaves = _leaves(traits.observation_space)
    obs_bytes = sum(math.prod(leaf.space.shape) * leaf.space.dtype.itemsize for leaf in obs_leaves)
    step_bytes = _STEP_BYTES + _FLOAT_BYTES * _outputs(traits) + obs_bytes
    slot_bytes = _SLOT_BYTES + _BATCH_COPIES * rollout.steps * step_bytes
    cause = f"rollout.envs is {rollout.envs:,} and rollout.steps is {rollout.steps:,}"
    return {cause: rollout.envs * slot_bytes}


def _policy_sizes(config: Config, inputs: int, outputs: int, has_cnn: bool) -> Sizes:
    """The memory of the built-in network's weights: its CNN, its core and its dense layers."""
    model = config.model
    networks = 2 if config.algorithm.has_critic else 1
    sizes = {}
    if has_cnn:
        weights = _CNN_KERNEL_WEIGHTS * _weight_count([1, *model.channels])
        weights += _CNN_FEATURES * model.channels[-1]
        sizes[f"model.channels is {list(model.channels)}"] = WEIGHT_BYTES * weights
    if model.memory:
        cells = model.memory_size
        weights = networks * _CORE_GATES * cells * (inputs + cells)
        sizes[f"model.memory_size is {cells:,}"] = WEIGHT_BYTES * weights
        inputs = cells

    widths = [inputs, *model.hidden]
    weights = networks * _weight_count(widths) + widths[-1] * outputs
    cause = f"model.hidden is {_listed(model.hidden)}"
    cause += f", between {inputs:,} inputs and {outputs:,} outputs"
    sizes[cause] = WEIGHT_BYTES * weights
    return sizes


def _critic_sizes(config: Config, inputs: int) -> Sizes:
    """The memory of the networks that an algorithm has beside the policy."""
    sizes = {}
    for name, (count, hidden) in config.algorithm.critic_layers().items():
        weights = count * _weight_count([inputs, *hidden, 1])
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
    cause = f"{setting} is {_listed(hidden)} and an update takes {steps:,} steps"
    return {cause: _FLOAT_BYTES * steps * sum(hidden)}


def _listed(widths: Sequence[int]) -> str:
    return reprlib.repr(list(widths))


def _width(leaf: Leaf) -> int:
    """How many numbers stand for `leaf` in a network. A choice has one for each option."""
    space = leaf.space
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return sum(option_counts(space))
    return math.prod(space.shape)


def _weight_count(widths: list[int]) -> int:
    """The number of weights in dense layers of these `widths`, without the biases."""
    return sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
