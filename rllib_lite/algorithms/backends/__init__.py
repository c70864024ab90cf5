"""Back ends: how a policy's predictions, and a loss's gradient, are computed.

`autograd.py` is the plain path, which serves any network and any loss. `choose_path`, in
`rllib_lite/fast_paths.py`, decides whether a fast path replaces it.
"""

import torch

from rllib_lite.algorithms.backends.autograd import AutogradBackend
from rllib_lite.algorithms.backends.cuda_graphs import CudaGraphBackend
from rllib_lite.config import Config
from rllib_lite.fast_paths import Method, choose_path
from rllib_lite.policies.policy import Policy


def backend_for(policy: Policy, config: Config, device: torch.device) -> AutogradBackend:
    """The back end that computes the updates of `policy` on the path that `choose_path` gives."""
    path = choose_path("updates", config, policy.config, policy.spaces, device.type)
    method = path.loaded()
    if method == Method.KERNELS:
        # These modules import Numba, which the other paths do without.
        if path.kernel == "descent":
            from rllib_lite.algorithms.backends.compiled import CompiledBackend

            return CompiledBackend(policy, config, device)
        from rllib_lite.algorithms.backends.compiled_off_policy import CompiledOffPolicyBackend

        return CompiledOffPolicyBackend(policy, config, device)
    if method == Method.CUDA_GRAPH:
        return CudaGraphBackend(policy, config, device)
    return AutogradBackend(policy, config, device)
