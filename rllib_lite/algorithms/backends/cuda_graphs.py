"""The fast path on a GPU: the plain path of PPO's loss, recorded once as a CUDA graph.

For a small network, launching the kernels costs far more than running them. A test holds the
result equal to the plain path. The off-policy algorithms are recorded in `off_policy/updates.py`.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rllib_lite.algorithms.backend import Sums
from rllib_lite.algorithms.backends.autograd import AutogradBackend, Observations
from rllib_lite.algorithms.ppo import ClippedLoss
from rllib_lite.algorithms.samples import Loss, Samples
from rllib_lite.config import Config
from rllib_lite.fast_paths import Method
from rllib_lite.policies.policy import Policy

_WARM_UP_PASSES = 2
"""Libraries make their buffers in these passes, which they cannot do during a recording."""


class _Recording(NamedTuple):
    """A CUDA graph of one backward pass, the tensors that it reads, and those that it writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    sums: Sums


def _tensors(samples: Samples[Observations]) -> list[Tensor]:
    return [*samples.inputs.leaves, *samples.columns.values()]


class CudaGraphBackend(AutogradBackend):
    """Replays the forward and backward pass of `ClippedLoss` from a graph for each size."""

    method = Method.CUDA_GRAPH

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        self._recordings: dict[int, _Recording] = {}
        """The recordings so far, by their number of steps."""
        self._scalars = torch.ones(1 + len(dataclasses.fields(ClippedLoss)), device=device)
        """The total weight and the loss's fields. A graph would keep a float as it was recorded."""
        self._scalars_on_host: tuple[float, ...] = ()

    def backward(self, loss: Loss, samples: Samples[Observations], total: float) -> Sums:
        """Add the loss's gradient to the parameters'. The next call overwrites the result."""
        if type(loss) is not ClippedLoss:  # The graph holds that class's formula, and no other.
            return super().backward(loss, samples, total)
        scalars = (total, *dataclasses.astuple(loss))
        if scalars != self._scalars_on_host:
            self._scalars_on_host = scalars
            self._scalars.copy_(torch.tensor(scalars))

        # A graph has a fixed shape, so the steps are padded to a power of two, with no weight. The
        # size goes by the count alone, not by earlier graphs, so that a resumed run rounds alike.
        count = len(samples.columns["weight"])
        size = 1 << (count - 1).bit_length()
        if size != count:
            samples = samples.take(torch.arange(size, device=self._device).clamp(max=count - 1))
            samples.columns["weight"][count:] = 0
        if size not in self._recordings:
            samples_copy = samples.take(torch.arange(size, device=self._device))
            self._recordings[size] = self._record(samples_copy)

        recording = self._recordings[size]
        for graph_input, tensor in zip(recording.inputs, _tensors(samples), strict=True):
            graph_input.copy_(tensor)
        recording.graph.replay()
        return recording.sums

    def _record(self, samples: Samples[Observations]) -> _Recording:
        """Record the plain backward pass on `samples`, and leave the gradients as they are."""
        scalars: list[Any] = list(self._scalars)  # Tensors stand in for the floats.
        total = scalars[0]
        loss = ClippedLoss(*scalars[1:])
        gradients = [p.grad for p in self._policy.parameters() if p.grad is not None]
        saved_gradients = [gradient.clone() for gradient in gradients]

        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                super().backward(loss, samples, total)
            torch._foreach_copy_(gradients, saved_gradients)
        torch.cuda.current_stream().wait_stream(stream)

        # The mode is thread-local because NCCL's watchdog thread makes calls of its own meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            sums = super().backward(loss, samples, total)
        return _Recording(graph, _tensors(samples), sums)
