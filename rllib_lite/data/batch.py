"""`Batch`: the rollouts that collectors make, that files store and that learners train on.

A batch holds trajectory segments of uneven length, one after another and without padding. Each
segment is called a row, as it is a row of the Arrow file.
"""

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
    """Rollouts as rows. A row is a trajectory segment: part of an episode, by one policy version.

    Row `i` owns `steps[offsets[i]:offsets[i + 1]]`. docs/formats.md lists the fields.
    """

    rows: TensorDict
    """Fields with one value per row, [rows, ...]."""
    steps: TensorDict
    """Fields with one value per step, [steps, ...]."""
    offsets: torch.Tensor
    """Where each row's steps start, and last the number of steps. int64, [rows + 1]."""
    text: dict[str, np.ndarray] = field(default_factory=dict)
    """Row fields that hold a string or None, as object arrays, [rows]."""

    def __post_init__(self) -> None:
        rows = self.rows.batch_size[0]
        steps = self.steps.batch_size[0]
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
        """The number of steps in all rows together."""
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
        sums = np.zeros(len(self))
        has_steps = self.lengths.cpu().numpy() > 0  # `reduceat` cannot sum an empty row.
        starts = self.offsets[:-1].cpu().numpy()[has_steps]
        sums[has_steps] = np.add.reduceat(values.detach().cpu().double().numpy(), starts)
        return sums

    def __getitem__(self, rows: RowIndex) -> Batch:
        """A copy of the rows named by a slice, positions or a mask."""
        chosen = row_positions(rows, len(self))
        index = torch.from_numpy(chosen).to(self.offsets.device)
        lengths = self.lengths[index]
        offsets = offsets_of(lengths)
        # All steps of a row move by the same shift, from their old place to their new one.
        shifts = (self.offsets[index] - offsets[:-1]).cpu().numpy()
        step_positions = shifts.repeat(lengths.cpu().numpy())
        step_positions += np.arange(len(step_positions))
        return Batch(
            take(self.rows, index),
            take(self.steps, torch.from_numpy(step_positions)),
            offsets,
            {name: values[chosen] for name, values in self.text.items()},
        )

    def to(self, device: torch.device | str) -> Batch:
        """The batch with its tensors on `device`. From the CPU to the CPU, nothing is copied."""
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
        rows = concat_fields([batch.rows for batch in batches])
        steps = concat_fields([batch.steps for batch in batches])
        offsets = offsets_of(torch.cat([batch.lengths for batch in batches]))
        text = {
            name: np.concatenate([batch.text[name] for batch in batches])
            for name in batches[0].text
        }
        return cls(rows, steps, offsets, text)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Batch:
        """Read an Arrow file, or map it if it is not compressed.

        Changing the batch's tensors never changes the file.
        """
        return cls(*read_batch(path))

    def write(self, path: str | os.PathLike[str], compression: Compression = "none") -> None:
        """Write the batch as an Arrow file.

        `compression` is none, zstd, or auto, which compresses a batch with large fields such as
        images.
        """
        write_batch(Fields(self.rows, self.steps, self.offsets, self.text), path, compression)

    @classmethod
    def from_proto(cls, proto: DataProto) -> Batch:
        """The batch that a `DataProto` holds, without the padding."""
        return cls(*unpad(proto))

    def to_proto(self) -> DataProto:
        """The batch as a `DataProto`, in which all rows are padded to the longest."""
        return pad(Fields(self.rows, self.steps, self.offsets, self.text))
