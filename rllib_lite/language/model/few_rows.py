"""A faster linear layer for generating on Intel's CPUs, where each step has only a few rows."""

import torch
from torch import Tensor, nn

_ROWS = range(8, 65)
"""The numbers of input rows for which the transposed product is used."""
_LEAST_WEIGHTS = 2**16
"""Layers with fewer weights than this are left as they are."""


class FewRowsLinear(nn.Linear):
    """A linear layer that computes `(W @ x.T).T` for inputs with few rows.

    For those, MKL takes up to twice as long for the usual `x @ W.T`. On AMD's CPUs the change gains
    nothing, and loses below 16 rows.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer. With gradients, with autocast or on a GPU, `nn.Linear` does it."""
        rows = input.numel() // self.in_features
        needs_plain_product = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if needs_plain_product or not input.is_cpu or rows not in _ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(rows, -1).T).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.view(*input.shape[:-1], -1)


def tune_for_few_rows(model: nn.Module) -> None:
    """Turn each large plain linear layer of `model` into a `FewRowsLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = FewRowsLinear
