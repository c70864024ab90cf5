"""The fast path on a GPU: the plain path of PPO's loss, recorded once as a CUDA graph.

For a small network, launching the kernels costs far more than running them. A test holds the
result equal to the plain path. The off-policy algorithms are recorded in `off_policy/updates.py`.
"""

import dataclasses
from typing import Any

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
_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Sums]
"""A graph, the tensors that it reads, and those that it writes."""


def _tensors(samples: Samples[Observations]) -> list[Tensor]:
    return [*samples.inputs.leaves, *samples.columns.values()]


class CudaGraphBackend(AutogradBackend):
    method = Method.CUDA_GRAPH

    def __init__(self, policy: Policy, config: Config, device: torch.device) -> None:
        super().__init__(policy, config, device)
        self._graphs: dict[int, _Recording] = {}
        self._numbers = torch.ones(1 + len(dataclasses.fields(ClippedLoss)), device=device)
        self._given: tuple[float, ...] = ()

    def backward(self, loss: Loss, samples: Samples[Observations], total: float) -> Sums:
        if type(loss) is not ClippedLoss:  # The graph holds that class's formula, and no other.
            return super().backward(loss, samples, total)
        if (given := (total, *dataclasses.astuple(loss))) != self._given:
            self._given = given
            self._numbers.copy_(torch.tensor(given))
        # By the count alone and not by what came before, so that a resumed run rounds alike.
        count = len(samples.columns["weight"])
        size = 1 << (count - 1).bit_length()
        if size != count:
            samples = samples.take(torch.arange(size, device=self._device).clamp(max=count - 1))
            samples.columns["weight"][count:] = 0
        if size not in self._graphs:
            self._graphs[size] = self._record(samples.take(torch.arange(size, device=self._device)))
        graph, inputs, sums = self._graphs[size]
        for recorded, tensor in zip(inputs, _tensors(samples), strict=True):
            recorded.copy_(tensor)
        graph.replay()
        return sums

    def _record(self, samples: Samples[Observations]) -> _Recording:
        numbers: list[Any] = list(self._numbers)  # Tensors stand in for the floats.
        arguments = ClippedLoss(*numbers[1:]), samples, numbers[0]
        gradients = [p.grad for p in self._policy.parameters() if p.grad is not None]
        before = [gradient.clone() for gradient in gradients]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                super().backward(*arguments)
            torch._foreach_copy_(gradients, before)
        torch.cuda.current_stream().wait_stream(stream)
        # NCCL's watchdog thread makes calls of its own meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            sums = super().backward(*arguments)
        return graph, _tensors(samples), sums
