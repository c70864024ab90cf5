"""The one batch type: rows of uneven length, without padding."""

from __future__ import annotations

import enum
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDict

if TYPE_CHECKING:
    from rllib_lite.data.proto import DataProto

Key = tuple[str, ...]
RowIndex = slice | Sequence[int] | np.ndarray | torch.Tensor


class End(enum.IntEnum):
    """Why a row ends. After `CUT` the episode goes on in another row."""

    TERMINATED = 0
    TRUNCATED = 1
    CUT = 2


@dataclass(frozen=True, eq=False)
class Batch:
    """Rollouts as rows: contiguous pieces of one episode, each made by one policy version.

    Row `i` owns `steps[offsets[i]:offsets[i + 1]]`. docs/formats.md lists the fields.
    """

    rows: TensorDict
    """Fields with one value per row, [rows, ...]."""
    steps: TensorDict
    """Fields with one value per step, [steps, ...]."""
    offsets: torch.Tensor
    """int64, [rows + 1]."""
    text: dict[str, np.ndarray] = field(default_factory=dict)
    """Row fields that hold a string or None, as object arrays, [rows]."""

    def __post_init__(self) -> None:
        rows, steps = self.rows.batch_size[0], self.steps.batch_size[0]
        offsets = self.offsets
        if len(offsets) != rows + 1 or offsets[0] != 0 or offsets[-1] != steps:
            raise ValueError(
                f"{rows} rows of {steps} steps need {rows + 1} offsets from 0 to {steps}; "
                f"got {offsets}"
            )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_steps(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def lengths(self) -> torch.Tensor:
        """Steps in each row, [rows]."""
        return self.offsets.diff()

    def per_step(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat each row's value for its steps: [rows, ...] -> [steps, ...]."""
        return values.repeat_interleave(self.lengths, dim=0, output_size=self.num_steps)

    def sum_per_row(self, values: torch.Tensor) -> np.ndarray:
        """Sum each row's steps in float64: [steps] -> [rows]."""
        sums, filled = np.zeros(len(self)), self.lengths.cpu().numpy() > 0
        starts = self.offsets[:-1].cpu().numpy()[filled]
        sums[filled] = np.add.reduceat(values.detach().cpu().double().numpy(), starts)
        return sums

    def __getitem__(self, rows: RowIndex) -> Batch:
        """A copy of the rows named by a slice, positions or a mask."""
        chosen = row_positions(rows, len(self))
        index = torch.from_numpy(chosen).to(self.offsets.device)
        lengths = self.lengths[index]
        offsets = offsets_of(lengths)
        shifts = (self.offsets[index] - offsets[:-1]).cpu().numpy()
        steps = shifts.repeat(lengths.cpu().numpy())
        steps += np.arange(len(steps))
        return Batch(
            take(self.rows, index),
            take(self.steps, torch.from_numpy(steps)),
            offsets,
            {name: values[chosen] for name, values in self.text.items()},
        )

    def to(self, device: torch.device | str) -> Batch:
        return Batch(
            self.rows.to(device), self.steps.to(device), self.offsets.to(device), self.text
        )

    @classmethod
    def concat(cls, batches: Sequence[Batch]) -> Batch:
        """The rows of all `batches`. An `info` scalar that some of them lack is NaN there."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            _concat_fields([batch.rows for batch in batches]),
            _concat_fields([batch.steps for batch in batches]),
            offsets_of(torch.cat([batch.lengths for batch in batches])),
            {name: np.concatenate([b.text[name] for b in batches]) for name in batches[0].text},
        )

    # The conversions live in modules that import this one.

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Batch:
        """Map an Arrow file. Numeric columns are not copied, and changing them spares the file."""
        from rllib_lite.data.arrow import read_batch

        return read_batch(path)

    def write(self, path: str | os.PathLike[str]) -> None:
        from rllib_lite.data.arrow import write_batch

        write_batch(self, path)

    @classmethod
    def from_proto(cls, proto: DataProto) -> Batch:
        from rllib_lite.data.proto import unpad

        return unpad(proto)

    def to_proto(self) -> DataProto:
        from rllib_lite.data.proto import pad

        return pad(self)


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def row_positions(rows: RowIndex, count: int) -> np.ndarray:
    """Any way of naming some of `count` rows, as int64 positions."""
    if isinstance(rows, torch.Tensor):
        rows = rows.cpu().numpy()
    return np.atleast_1d(np.arange(count)[rows]).copy()


def leaves(fields: TensorDict) -> dict[Key, torch.Tensor]:
    """Every tensor of a nested TensorDict, by its path."""
    return {
        (key,) if isinstance(key, str) else key: value
        for key, value in fields.items(include_nested=True, leaves_only=True)
    }


def nest(tensors: dict[Key, Any], *size: int) -> TensorDict:
    """The inverse of `leaves`. Takes NumPy arrays too, without copying them."""
    return TensorDict({key: torch.as_tensor(value) for key, value in tensors.items()}, list(size))


def picked(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`values[positions]` for positions that are in range, several times faster."""
    if not values.is_cpu or values.requires_grad or values.dtype == torch.bfloat16:
        return values.index_select(0, positions)
    # Into torch's memory, which is always aligned alike: MKL rounds by alignment.
    out = values.new_empty(len(positions), *values.shape[1:])
    values.numpy().take(positions.numpy(), 0, out.numpy(), "wrap")
    return out


def take(fields: TensorDict, index: torch.Tensor) -> TensorDict:
    """The entries at `index` of every tensor. Both `Batch` and `DataProto` select with this."""
    taken = {key: picked(value, index.to(value.device)) for key, value in leaves(fields).items()}
    return nest(taken, len(index), *fields.batch_size[1:])


def _concat_fields(parts: Sequence[TensorDict]) -> TensorDict:
    flat = [(leaves(part), part.batch_size[0]) for part in parts]
    joined = {}
    for key in {key: None for tensors, _ in flat for key in tensors}:
        if key[0] != "info" and not all(key in tensors for tensors, _ in flat):
            raise ValueError(f"cannot join batches: only some have the field {'.'.join(key)}")
        joined[key] = torch.cat(
            [
                tensors[key] if key in tensors else torch.full((size,), torch.nan)
                for tensors, size in flat
            ]
        )
    return nest(joined, sum(size for _, size in flat))
