"""Nested fields of tensors, as both `Batch` and `DataProto` hold them.

A field is one tensor of a TensorDict, and its `Key` is the path to it, such as ("obs", "image").
The functions here flatten, nest, select from and join such fields.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

Key = tuple[str, ...]
RowIndex = slice | Sequence[int] | np.ndarray | torch.Tensor
LARGE = 1024
"""From this many values a step, a field such as an image is worth compressing."""


class End(enum.IntEnum):
    """Why a row ends. After `CUT` the episode goes on in another row."""

    TERMINATED = 0
    TRUNCATED = 1
    CUT = 2


class Fields(NamedTuple):
    """The contents of a `Batch`, for the modules that convert it."""

    rows: TensorDict
    steps: TensorDict
    offsets: torch.Tensor
    text: dict[str, np.ndarray]


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    """Where each row starts if rows of these `lengths` follow each other, and last their sum."""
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


def nest(tensors: Mapping[Key, torch.Tensor | np.ndarray], *size: int) -> TensorDict:
    """The inverse of `leaves`, with the batch size `size`. NumPy arrays are not copied."""
    return TensorDict({key: torch.as_tensor(value) for key, value in tensors.items()}, list(size))


def take_rows(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """`values[positions]` for positions that are in range, several times faster."""
    if not values.is_cpu or values.requires_grad or values.dtype == torch.bfloat16:
        return values.index_select(0, positions)
    # Into torch's memory, which is always aligned alike: MKL rounds by alignment.
    out = values.new_empty(len(positions), *values.shape[1:])
    # In its default mode, `take` would write to a temporary copy of `out`.
    values.numpy().take(positions.numpy(), axis=0, out=out.numpy(), mode="wrap")
    return out


def take(fields: TensorDict, index: torch.Tensor) -> TensorDict:
    """The entries at `index` of every tensor. Both `Batch` and `DataProto` select with this."""
    taken = {key: take_rows(value, index.to(value.device)) for key, value in leaves(fields).items()}
    return nest(taken, len(index), *fields.batch_size[1:])


def concat_fields(parts: Sequence[TensorDict]) -> TensorDict:
    """Join `parts` along their first axis. A field of `info` that a part lacks is NaN there."""
    tensors_by_part = [leaves(part) for part in parts]
    sizes = [part.batch_size[0] for part in parts]
    all_keys = dict.fromkeys(key for tensors in tensors_by_part for key in tensors)
    joined = {}
    for key in all_keys:
        pieces = []
        for tensors, size in zip(tensors_by_part, sizes, strict=True):
            if key in tensors:
                pieces.append(tensors[key])
            elif key[0] == "info":
                pieces.append(torch.full((size,), torch.nan))
            else:
                raise ValueError(f"cannot join batches: only some have the field {'.'.join(key)}")
        joined[key] = torch.cat(pieces)
    return nest(joined, sum(sizes))
