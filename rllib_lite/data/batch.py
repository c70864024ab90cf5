"""The one batch type: rows of uneven length, without padding."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDict

from rllib_lite.data.arrow import Compression, read_batch, write_batch
from rllib_lite.data.fields import Fields, RowIndex, concat_fields, offsets_of, row_positions, take
from rllib_lite.data.proto import DataProto, pad, unpad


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
        if self.offsets.is_cpu and torch.device(device).type == "cpu":
            return self
        return Batch(
            self.rows.to(device), self.steps.to(device), self.offsets.to(device), self.text
        )

    @classmethod
    def concat(cls, batches: Sequence[Batch]) -> Batch:
        """The rows of all `batches`. An `info` scalar that some of them lack is NaN there."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            concat_fields([batch.rows for batch in batches]),
            concat_fields([batch.steps for batch in batches]),
            offsets_of(torch.cat([batch.lengths for batch in batches])),
            {name: np.concatenate([b.text[name] for b in batches]) for name in batches[0].text},
        )

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Batch:
        """Read an Arrow file, or map it if it is not compressed. Changes spare the file."""
        return cls(*read_batch(path))

    def write(self, path: str | os.PathLike[str], compression: Compression = "none") -> None:
        write_batch(Fields(self.rows, self.steps, self.offsets, self.text), path, compression)

    @classmethod
    def from_proto(cls, proto: DataProto) -> Batch:
        return cls(*unpad(proto))

    def to_proto(self) -> DataProto:
        return pad(Fields(self.rows, self.steps, self.offsets, self.text))
