"""A faster linear layer for generating on a CPU, where each step has only a few rows."""

import torch
from torch import Tensor, nn

from rllib_lite.base.cpu import is_intel

_LEAST_WEIGHTS = 2**16
"""Layers with fewer weights than this are left as they are."""


class FewRowsLinear(nn.Linear):
    """A linear layer that computes `(W @ x.T).T` for inputs with few rows.

    For those, MKL takes up to twice as long for the usual `x @ W.T`.
    """

    few_rows: range
    """The numbers of input rows for which the transposed product is used."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer. With gradients, with autocast or on a GPU, `nn.Linear` does it."""
        rows = input.numel() // self.in_features
        needs_plain_product = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if needs_plain_product or not input.is_cpu or rows not in self.few_rows:
            return super().forward(input)
        output = (self.weight @ input.reshape(rows, -1).T).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.view(*input.shape[:-1], -1)


def rows_that_gain() -> range:
    """The numbers of rows for which the transposed product was measured to gain on such a CPU."""
    if is_intel():
        return range(8, 65)
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        return range(2, 65)
    return range(0)  # It has also been seen to gain nothing on an AMD, and to lose below 16 rows.


def tune_for_few_rows(model: nn.Module, few_rows: range) -> None:
    """Turn each large plain linear layer of `model` into a `FewRowsLinear`, in place."""
    for module in model.modules():
        if few_rows and type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = FewRowsLinear
            vars(module)["few_rows"] = few_rows
