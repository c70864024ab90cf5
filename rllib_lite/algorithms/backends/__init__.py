"""Back ends: how a policy's predictions, and a loss's gradient, are computed."""

import torch

from rllib_lite.algorithms.backends.autograd import AutogradBackend
from rllib_lite.algorithms.backends.cuda_graphs import CudaGraphBackend
from rllib_lite.algorithms.backends.fused import FusedBackend, is_fusable
from rllib_lite.config import Config
from rllib_lite.kernels import why_unavailable
from rllib_lite.policies.networks import is_plain
from rllib_lite.policies.policy import Policy


def fastest_backend(policy: Policy, config: Config, device: torch.device) -> AutogradBackend:
    """The back end for a network on observations. The others fall back on the plain one."""
    kind = AutogradBackend
    if device.type == "cuda" and is_plain(policy.model) and not config.learner.bf16:
        kind = CudaGraphBackend
    elif _can_be_compiled(policy, config, device):
        from rllib_lite.algorithms.backends.compiled import CompiledBackend  # Imports Numba.

        kind = CompiledBackend
    elif is_fusable(policy) and not config.learner.bf16:
        kind = FusedBackend
    return kind(policy, config, device)


def _can_be_compiled(policy: Policy, config: Config, device: torch.device) -> bool:
    learner = config.learner
    is_alone = learner.workers <= 1 and not (learner.micro_batch_size or learner.bf16)
    is_ours = config.algorithm.type == "ppo"  # Another's gradients are worth torch's threads.
    return (
        policy.is_compiled
        and is_alone
        and is_ours
        and device.type == "cpu"
        and not why_unavailable("descent")
    )
