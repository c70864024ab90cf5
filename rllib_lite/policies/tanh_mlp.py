"""The fast path of a tanh network on the CPU: the same function in fewer, cheaper operations.

torch's CPU tanh costs three times its sigmoid, and tanh(x) = 2 sigmoid(2x) - 1. Done in place,
with the backward pass written out, that needs neither more memory nor more passes than tanh.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_ONE, _TWO = torch.tensor(1.0), torch.tensor(2.0)  # A Python number is converted on every call.


class TanhMlp(nn.Sequential):
    """Linear layers with `nn.Tanh` between. On the fast path, hooks on its layers do not fire."""

    def forward(self, inputs: Tensor) -> Tensor:
        if (
            not inputs.is_cpu
            or inputs.dtype != torch.float32
            or torch.is_autocast_enabled("cpu")
            or torch.compiler.is_compiling()
        ):
            return super().forward(inputs)
        linears: list[Any] = list(self)[::2]
        parameters = [tensor for layer in linears for tensor in (layer.weight, layer.bias)]
        if torch.is_grad_enabled():
            return _Differentiable.apply(inputs, *parameters)
        return _activations(inputs, parameters)[-1]


def _activations(inputs: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The input of every layer, then the output of the last."""
    found = [inputs]
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        doubled = torch.addmm(bias, found[-1], weight.t(), beta=2, alpha=2)
        found.append(doubled.sigmoid_().mul_(_TWO).sub_(_ONE))
    return [*found, torch.addmm(parameters[-1], found[-1], parameters[-2].t())]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *parameters: Tensor) -> Tensor:
        *layer_inputs, outputs = _activations(inputs, parameters)
        ctx.save_for_backward(*layer_inputs, *parameters[::2])
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        layers = len(saved) // 2
        gradients: list[Tensor] = []
        for at in reversed(range(layers)):
            inputs, weight = saved[at], saved[layers + at]
            # The product is several times faster with its narrow side first.
            narrow = inputs.shape[1] < gradient.shape[1]
            of_weight = inputs.t().mm(gradient).t() if narrow else gradient.t().mm(inputs)
            gradients[:0] = of_weight, gradient.sum(0)
            if at:
                gradient = gradient.mm(weight)
                torch.ops.aten.tanh_backward.grad_input(gradient, inputs, grad_input=gradient)
        return gradient.mm(saved[layers]) if ctx.needs_input_grad[0] else None, *gradients
