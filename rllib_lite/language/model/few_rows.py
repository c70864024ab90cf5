"""A faster linear layer for generating on Intel's CPUs, where each step has only a few rows."""

import torch
from torch import Tensor, nn

_ROWS = range(8, 65)
_LEAST_WEIGHTS = 2**16


class FewRowsLinear(nn.Linear):
    """Computes (W x')' and not x W', which for these rows takes MKL up to twice as long.

    On AMD's CPUs it gains nothing, and loses below 16 rows.
    """

    def forward(self, input: Tensor) -> Tensor:
        count = input.numel() // self.in_features
        plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if plain or not input.is_cpu or count not in _ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(count, -1).T).T.contiguous()
        if self.bias is not None:
            output += self.bias
        return output.view(*input.shape[:-1], -1)


def tune_for_few_rows(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = FewRowsLinear
