"""The inputs of a log's models: each column standardised, and one-hot too if it has few values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rllib_lite.policies.ensemble import mean_and_std

MOST_ONE_HOT = 512
"""The most one-hot features of all columns together."""
_FEW_VALUES = 64


@dataclass(frozen=True)
class Features:
    """Turns rows of columns into float64 features: first all columns, then the one-hot ones."""

    mean: Tensor
    std: Tensor
    column: Tensor
    """For each one-hot feature, the column that it looks at."""
    lower: Tensor
    upper: Tensor
    """A one-hot feature is 1 between these two, which lie halfway to the next logged values."""

    @classmethod
    def of(cls, rows: Tensor, is_label: Sequence[bool]) -> Self:
        """The features for logged `rows`. A column that `is_label` is one-hot at any size."""
        columns = [torch.zeros(0, dtype=torch.long)]
        lowers = [rows.new_zeros(0)]
        uppers = [rows.new_zeros(0)]
        room = MOST_ONE_HOT
        for index, column in enumerate(rows.T):
            values = column.unique()
            most = room if is_label[index] else min(_FEW_VALUES, room)
            if 2 < len(values) <= most:  # With two values, the column itself says all.
                edges = (values[:-1] + values[1:]) / 2
                infinity = rows.new_full((1,), torch.inf)
                columns.append(torch.full((len(values),), index))
                lowers.append(torch.cat([-infinity, edges]))
                uppers.append(torch.cat([edges, infinity]))
                room -= len(values)
        mean, std = mean_and_std(rows)
        return cls(mean, std, torch.cat(columns), torch.cat(lowers), torch.cat(uppers))

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.mean) + len(self.column)

    def __call__(self, rows: Tensor) -> Tensor:
        """The features of `rows`, [..., columns]."""
        values = rows[..., self.column]
        one_hot = (values > self.lower) & (values <= self.upper)
        return torch.cat([self.standardised(rows), one_hot], -1)

    def standardised(self, rows: Tensor) -> Tensor:
        """`rows` with mean 0 and standard deviation 1 over the log."""
        return (rows - self.mean) / self.std

    def as_inputs(self, rows: Tensor, *more_columns: Tensor) -> Tensor:
        """The features in float32, followed by `more_columns`, made a part at a time."""
        flat = rows.reshape(-1, rows.shape[-1])
        inputs = torch.cat([self(part).float() for part in flat.split(16_384)])
        inputs = inputs.reshape(*rows.shape[:-1], self.size)
        return torch.cat([inputs, *(column.float()[..., None] for column in more_columns)], -1)
