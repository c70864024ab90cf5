"""The fast path of `Objective.backward` on a GPU: the plain path, recorded once as a CUDA graph.

For a small network, launching the kernels costs far more than running them. A test holds the
result equal to the plain path.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from rllib_lite.algorithms.objective import Coefficients, Objective, Samples

_WARM_UP_PASSES = 2


def _tensors(samples: Samples) -> list[Tensor]:
    fields = samples.actions, samples.log_probs, samples.advantages, samples.targets
    return [*samples.obs, *(field for field in fields if field is not None), samples.weights]


class GraphedObjective(Objective):
    def __init__(self, policy: Any, device: torch.device, bf16: bool) -> None:
        super().__init__(policy, device, bf16)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}
        self._numbers = torch.ones(5, device=device)
        self._given: tuple[float, ...] = ()

    def backward(self, samples: Samples, total: float, coefficients: Coefficients) -> Tensor:
        if (given := (total, *dataclasses.astuple(coefficients))) != self._given:
            self._given = given
            self._numbers.copy_(torch.tensor(given))
        # By the count alone and not by what came before, so that a resumed run rounds alike.
        count = len(samples.weights)
        size = 1 << (count - 1).bit_length()
        if size != count:
            samples = samples.take(torch.arange(size, device=self._device).clamp(max=count - 1))
            samples.weights[count:] = 0
        if size not in self._graphs:
            self._graphs[size] = self._record(samples.take(torch.arange(size, device=self._device)))
        graph, inputs, sums = self._graphs[size]
        for recorded, tensor in zip(inputs, _tensors(samples), strict=True):
            recorded.copy_(tensor)
        graph.replay()
        return sums

    def _record(self, samples: Samples) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        numbers: list[Any] = list(self._numbers)
        arguments = samples, numbers[0], Coefficients(*numbers[1:])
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
