"""The one place that decides between the plain path and a fast one, for a control policy.

A fast path replaces Python code, and would so ignore any change to it. It is therefore given only
to the exact built-in algorithms and network, never to a subclass or to what `model.id` builds.
"""

from typing import Literal

from rllib_lite.algorithms.backend import ComputePath, Method
from rllib_lite.algorithms.off_policy.bc import BC
from rllib_lite.algorithms.off_policy.dqn import DQN
from rllib_lite.algorithms.off_policy.iql import IQL
from rllib_lite.algorithms.off_policy.sac import SAC
from rllib_lite.algorithms.ppo import PPO
from rllib_lite.config import Config
from rllib_lite.kernels import why_unavailable
from rllib_lite.policies.distributions import Categorical, Gaussian
from rllib_lite.policies.policy import Policy

_UPDATE_KERNELS: dict[type, str] = {
    PPO: "descent",
    SAC: "sac",
    DQN: "dqn",
    BC: "passes",
    IQL: "passes",
}
"""For each built-in algorithm, the module of `kernels` that computes its updates on a CPU."""


def choose_path(
    work: Literal["acting", "updates"], config: Config, policy: Policy | None, device: str
) -> ComputePath:
    """How `work` is computed for `policy` on a `device` of the type cpu or cuda, and why.

    If the kernels are chosen, they have been loaded. A worker that has no policy yet passes None,
    to load them early; the choice then goes by the settings alone.
    """
    model = policy.config if policy else config.model
    if not config.learner.fast_path:
        return _plain("learner.fast_path is false")
    if model.id:
        return _plain("model.id names a model of your own")
    if model.memory:
        return _plain("the network is recurrent")
    has_cnn = policy.has_cnn if policy else model.cnn == "nature"
    if work == "acting":
        return _plain("the network has a CNN") if has_cnn else _kernels("acting")

    algorithm = config.algorithm_class()
    if algorithm not in _UPDATE_KERNELS:
        return _plain("algorithm.type names a class of your own")
    if config.learner.bf16:
        return _plain("learner.bf16 is set")
    # PPO records a graph for each size of minibatch, which for a CNN takes too much memory.
    if has_cnn and (device == "cpu" or algorithm is PPO):
        return _plain("the network has a CNN")
    if device == "cuda":
        return ComputePath(Method.CUDA_GRAPH, "the algorithm and the network are built in")

    if config.learner.workers > 1:
        return _plain("learner.workers is above 1")
    if config.learner.micro_batch_size:
        return _plain("learner.micro_batch_size is set")
    if algorithm is PPO and policy and type(policy.distribution) not in (Categorical, Gaussian):
        return _plain("PPO's kernel takes only Discrete, MultiDiscrete and Box actions")
    return _kernels(_UPDATE_KERNELS[algorithm])


def _plain(reason: str) -> ComputePath:
    return ComputePath(Method.PLAIN, reason)


def _kernels(module: str) -> ComputePath:
    failure = why_unavailable(module)
    if failure:
        return ComputePath(Method.PLAIN, f"Numba does not work here ({failure})", is_fallback=True)
    return ComputePath(Method.KERNELS, "the network is the built-in dense one, on a CPU")
