"""Running mean and variance, for normalising observations and rewards."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

VARIANCE_FLOOR = 1e-24
"""Added to a variance only so that a constant divides by no zero: any unit is far above it."""
LIMIT = 10.0
"""Normalised values are clipped to plus or minus this."""


class RunningMoments(nn.Module):
    """The moments of all values seen so far. They are buffers, so they travel with the weights."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int] = (), variance_floor: float = VARIANCE_FLOOR) -> None:
        super().__init__()
        self._variance_floor = variance_floor
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(tuple(shape), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(tuple(shape), dtype=torch.float64))

    def update(self, values: Tensor) -> None:
        """Add `values`, [n, *shape], by the pairwise formula of Chan, Golub and LeVeque (1979)."""
        variance, mean = torch.var_mean(values.double(), 0, correction=0)
        new_share = len(values) / (self.count + len(values))
        mean_shift = mean - self.mean
        self.variance.lerp_(variance, new_share)
        self.variance.add_(mean_shift.square() * new_share * (1 - new_share))
        self.mean += mean_shift * new_share
        self.count += len(values)

    @property
    def std(self) -> Tensor:
        """The standard deviation, which the variance floor keeps above zero."""
        return (self.variance + self._variance_floor).sqrt()

    def forward(self, values: Tensor) -> Tensor:
        """`values` standardised and clipped to `LIMIT`, as float32."""
        return ((values - self.mean) / self.std).clamp(-LIMIT, LIMIT).float()
