"""`DataProto`: the padded view of a batch that verl's and RAGEN's users know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rllib_lite.data.fields import (
    Fields,
    RowIndex,
    leaves,
    nest,
    offsets_of,
    row_positions,
    take,
)

REWARDS = "original_rm_scores"
_MASK = "attention_mask"
_ROWS = "rows"
_IDS = {"group_id": "group_ids", "episode_id": "episode_ids"}


@dataclass(eq=False)
class DataProto:
    """Tensors [rows, steps, ...], NumPy arrays [rows] and facts about the whole."""

    batch: TensorDict = None
    non_tensor_batch: dict[str, np.ndarray] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.non_tensor_batch = {
            name: np.asarray(values) for name, values in self.non_tensor_batch.items()
        }
        if self.batch is None:
            self.batch = nest({}, len(next(iter(self.non_tensor_batch.values()), ())))
        for name, values in self.non_tensor_batch.items():
            if len(values) != len(self):
                raise ValueError(f"{name} has {len(values)} entries for {len(self)} rows")

    @classmethod
    def from_dict(
        cls,
        tensors: Mapping[str, torch.Tensor],
        non_tensors: Mapping[str, Any] | None = None,
        meta_info: Mapping[str, Any] | None = None,
    ) -> DataProto:
        batch = TensorDict(dict(tensors), [len(next(iter(tensors.values())))]) if tensors else None
        return cls(batch, dict(non_tensors or {}), dict(meta_info or {}))

    def __len__(self) -> int:
        return int(self.batch.batch_size[0])

    def __getitem__(self, rows: RowIndex) -> DataProto:
        """A copy of the rows named by a slice, positions or a mask."""
        chosen = row_positions(rows, len(self))
        return DataProto(
            take(self.batch, torch.from_numpy(chosen)),
            {name: values[chosen] for name, values in self.non_tensor_batch.items()},
            dict(self.meta_info),
        )

    @classmethod
    def concat(cls, protos: Sequence[DataProto]) -> DataProto:
        """The rows of all `protos`, with the first one's `meta_info`."""
        first = protos[0]
        return cls(
            torch.cat([proto.batch for proto in protos]),
            {
                name: np.concatenate([proto.non_tensor_batch[name] for proto in protos])
                for name in first.non_tensor_batch
            },
            dict(first.meta_info),
        )

    def per_step(self, name: str) -> torch.Tensor:
        """The field `name` as [rows, steps], whether or not it ends in an axis of 1."""
        if name not in self.batch:
            raise ValueError(f"the DataProto has no {name}; it has {list(self.batch.keys())}")
        values = self.batch[name]
        if values.ndim > 3 or (values.ndim == 3 and values.shape[2] != 1):
            raise ValueError(f"{name} has shape {list(values.shape)}; give [N, T] or [N, T, 1]")
        return values.flatten(1) if values.ndim > 1 else values[:, None]


def pad(batch: Fields) -> DataProto:
    """Step fields padded with zeros on the right; row fields under `rows`."""
    lengths = batch.offsets.diff()
    width = int(lengths.max()) if len(lengths) else 0
    position = torch.arange(width, device=batch.offsets.device)
    real = position < lengths[:, None]
    source = torch.where(real, batch.offsets[:-1, None] + position, batch.offsets[-1])
    tensors = {(_MASK,): real, **{(_ROWS, *key): row for key, row in leaves(batch.rows).items()}}
    for key, values in leaves(batch.steps).items():
        with_zero = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        tensors[(REWARDS,) if key == ("reward",) else key] = with_zero[source]
    ids = {many: batch.rows[one].cpu().numpy() for one, many in _IDS.items() if one in batch.rows}
    return DataProto(nest(tensors, len(lengths)), {**ids, **batch.text})


def unpad(proto: DataProto) -> Fields:
    """The inverse of `pad`. A tensor is a step field if it is as wide as the rewards.

    Ids that are not integers are replaced by their rank. `meta_info` is not carried over.
    """
    rewards = proto.per_step(REWARDS)
    tensors = leaves(proto.batch) | {(REWARDS,): rewards}
    real = torch.ones_like(rewards, dtype=torch.bool)
    if (_MASK,) in tensors and tensors[(_MASK,)].shape == rewards.shape:
        real = tensors.pop((_MASK,)).bool()
    rows: dict[tuple[str, ...], torch.Tensor | np.ndarray] = {}
    steps, text = {}, {}
    for key, values in tensors.items():
        if key[0] == _ROWS:
            rows[key[1:]] = values
        elif values.shape[:2] == real.shape:
            steps[("reward",) if key == (REWARDS,) else key] = values[real]
        else:
            rows[key] = values
    singular = {many: one for one, many in _IDS.items()}
    for name, array in proto.non_tensor_batch.items():
        if name in singular:
            whole = all(isinstance(value, int) for value in array.tolist())
            ids = array if whole else np.unique(array, return_inverse=True)[1]
            rows[(singular[name],)] = ids.astype(np.int64)
        elif array.dtype.kind in "biuf":
            rows[(name,)] = array
        else:
            text[name] = array.astype(object)
    offsets = offsets_of(real.sum(1))
    return Fields(nest(rows, len(proto)), nest(steps, int(offsets[-1])), offsets, text)
