"""The one place that decides between plain torch and a fast path, for a control policy.

A fast path replaces Python code, and would so ignore any change to it. It is therefore given only
to the built-in algorithms and network, never to a subclass or to what `model.id` builds.

This module needs no torch, so that `--dry-run` can report the choice at once.
"""

from enum import StrEnum
from typing import Any, Literal, NamedTuple

from gymnasium.spaces import Box, Discrete, MultiDiscrete, Space

from rllib_lite.base.spaces import Spaces, SpaceTree, has_image_shape
from rllib_lite.config import Config
from rllib_lite.config.sections.model import ModelConfig
from rllib_lite.kernels import why_unavailable

_UPDATE_KERNELS = {"ppo": "descent", "sac": "sac", "dqn": "dqn", "bc": "passes", "iql": "passes"}
"""For each built-in `algorithm.type`, the module of `kernels` that makes its updates on a CPU."""
UPDATE_PATH = "update path"
"""The key under which a run's `Progress.resolved` has the `Method` that made its updates."""


class Method(StrEnum):
    """What does the arithmetic: the plain path, or one of the fast ones."""

    PLAIN = "plain torch"
    KERNELS = "compiled kernels"
    CUDA_GRAPH = "a CUDA graph"
    SHARED_PREFIXES = "shared prefixes"


class ComputePath(NamedTuple):
    """The method that was chosen for acting or for updates, and why."""

    method: Method
    reason: str
    kernel: str | None = None
    """The module of `kernels` that the method needs."""

    def failure(self) -> str | None:
        """Load the kernel, which the first time compiles it. Returns why that failed, if it did."""
        return why_unavailable(self.kernel) if self.kernel else None

    def loaded(self) -> Method:
        """The method, ready for use. It is the plain one if Numba does not work on this machine."""
        return Method.PLAIN if self.failure() else self.method


def choose_path(
    work: Literal["acting", "updates"],
    config: Config,
    model: ModelConfig,
    spaces: Spaces | None,
    device: str = "cpu",
) -> ComputePath:
    """How `work` is computed, and why.

    Args:
        work: Choosing actions on a collector, or making updates on a learner.
        config: The run's settings.
        model: The policy's network. That of a baseline need not be `config.model`.
        spaces: The policy's observation and action space. While those are not known, the choice
            goes by the settings alone.
        device: cpu or cuda.
    """
    if not config.learner.fast_path:
        return _plain("learner.fast_path is false")
    if model.id:
        return _plain("model.id names a model of your own")
    if model.memory:
        return _plain("the network is recurrent")
    has_cnn = builds_cnn(model, spaces[0] if spaces else None)
    if work == "acting":
        return _plain("the network has a CNN") if has_cnn else _kernels("acting")

    # A user's class, also a subclass of ours, is named by an import string.
    kernel = _UPDATE_KERNELS.get(config.algorithm.type)
    if kernel is None:
        return _plain("algorithm.type names a class of your own")
    if config.learner.bf16:
        return _plain("learner.bf16 is set")
    is_ppo = kernel == "descent"
    # PPO records a graph for each size of minibatch, which for a CNN takes too much memory.
    if has_cnn and (device == "cpu" or is_ppo):
        return _plain("the network has a CNN")
    if device == "cuda":
        return ComputePath(Method.CUDA_GRAPH, "the algorithm and the network are built in")

    if config.learner.learners > 1:
        return _plain("learner.workers is above 1")
    if config.learner.micro_batch_size:
        return _plain("learner.micro_batch_size is set")
    if is_ppo and spaces:
        _, action_space = spaces
        if not isinstance(action_space, Discrete | MultiDiscrete | Box):
            return _plain("PPO's kernel takes only Discrete, MultiDiscrete and Box actions")
    return _kernels(kernel)


def builds_cnn(model: ModelConfig, observation_space: Space[Any] | None) -> bool:
    """Whether the built-in network has a CNN. Without a space, that goes by `model.cnn` alone."""
    if observation_space is None:
        return model.cnn == "nature"
    has_images = any(has_image_shape(leaf.space) for leaf in SpaceTree(observation_space).leaves)
    return has_images and bool(model.channels)


def _plain(reason: str) -> ComputePath:
    return ComputePath(Method.PLAIN, reason)


def _kernels(module: str) -> ComputePath:
    return ComputePath(Method.KERNELS, "the network is the built-in dense one", module)
