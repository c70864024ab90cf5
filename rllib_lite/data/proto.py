"""`DataProto`: the padded view of a batch that verl's and RAGEN's users know.

The package itself works on `Batch`, which has no padding. `pad` and `unpad` convert between the
two, and the filters take either.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rllib_lite.data.fields import (
    Fields,
    Key,
    RowIndex,
    leaves,
    nest,
    offsets_of,
    row_positions,
    take,
)

REWARDS = "original_rm_scores"
"""What a `DataProto` calls the step field that a `Batch` calls `reward`."""
_MASK = "attention_mask"
"""The field that is true at real steps, and false in the padding."""
_ROWS = "rows"
"""The key under which a batch's row fields are nested."""
_PROTO_ID_NAMES = {"group_id": "group_ids", "episode_id": "episode_ids"}
_BATCH_ID_NAMES = {proto_name: name for name, proto_name in _PROTO_ID_NAMES.items()}


@dataclass(eq=False)
class DataProto:
    """A padded batch.

    Attributes:
        batch: Tensors, [rows, steps, ...].
        non_tensor_batch: NumPy arrays, [rows].
        meta_info: Facts about the whole batch.
    """

    batch: TensorDict = None
    non_tensor_batch: dict[str, np.ndarray] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.non_tensor_batch = {
            name: np.asarray(values) for name, values in self.non_tensor_batch.items()
        }
        if self.batch is None:
            first_array = next(iter(self.non_tensor_batch.values()), ())
            self.batch = nest({}, len(first_array))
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
        """A `DataProto` from plain dicts. All tensors and arrays have the rows as first axis."""
        batch = None
        if tensors:
            first_tensor = next(iter(tensors.values()))
            batch = TensorDict(dict(tensors), [len(first_tensor)])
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
    """`batch` with its step fields padded with zeros on the right, and row fields under `rows`."""
    lengths = batch.offsets.diff()
    width = int(lengths.max()) if len(lengths) else 0
    position = torch.arange(width, device=batch.offsets.device)
    is_real = position < lengths[:, None]
    # The padding reads the step after the last, which is a zero that is appended below.
    source_steps = torch.where(is_real, batch.offsets[:-1, None] + position, batch.offsets[-1])

    tensors: dict[Key, torch.Tensor] = {(_MASK,): is_real}
    for key, values in leaves(batch.rows).items():
        tensors[(_ROWS, *key)] = values
    for key, values in leaves(batch.steps).items():
        with_zero = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        proto_key = (REWARDS,) if key == ("reward",) else key
        tensors[proto_key] = with_zero[source_steps]

    ids = {
        proto_name: batch.rows[name].cpu().numpy()
        for name, proto_name in _PROTO_ID_NAMES.items()
        if name in batch.rows
    }
    return DataProto(nest(tensors, len(lengths)), ids | batch.text)


def unpad(proto: DataProto) -> Fields:
    """The inverse of `pad`. A tensor is a step field if it is as wide as the rewards.

    Ids that are not integers are replaced by their rank. `meta_info` is not carried over.
    """
    rewards = proto.per_step(REWARDS)
    tensors = leaves(proto.batch) | {(REWARDS,): rewards}
    is_real = torch.ones_like(rewards, dtype=torch.bool)
    if (_MASK,) in tensors and tensors[(_MASK,)].shape == rewards.shape:
        is_real = tensors.pop((_MASK,)).bool()

    rows: dict[Key, torch.Tensor | np.ndarray] = {}
    steps = {}
    for key, values in tensors.items():
        if key[0] == _ROWS:
            rows[key[1:]] = values
        elif values.shape[:2] == is_real.shape:
            batch_key = ("reward",) if key == (REWARDS,) else key
            steps[batch_key] = values[is_real]
        else:
            rows[key] = values

    text = {}
    for name, array in proto.non_tensor_batch.items():
        if name in _BATCH_ID_NAMES:
            rows[(_BATCH_ID_NAMES[name],)] = _integer_ids(array)
        elif array.dtype.kind in "biuf":
            rows[(name,)] = array
        else:
            text[name] = array.astype(object)
    offsets = offsets_of(is_real.sum(1))
    return Fields(nest(rows, len(proto)), nest(steps, int(offsets[-1])), offsets, text)


def _integer_ids(ids: np.ndarray) -> np.ndarray:
    """`ids` as int64: themselves if all are integers, and otherwise their ranks."""
    if all(isinstance(value, int) for value in ids.tolist()):
        return ids.astype(np.int64)
    _, ranks = np.unique(ids, return_inverse=True)
    return ranks.astype(np.int64)
