"""What a caller gives `act`, checked and made into leaves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.masks import MASK, flat_mask, is_in_observation
from rllib_lite.base.spaces import Leaf, SpaceTree
from rllib_lite.errors import InputError


def given_leaves(
    tree: SpaceTree, actions: Space[Any], obs: Any, mask: Any
) -> tuple[list[np.ndarray], bool]:
    """Each is [n, ...]. Also says whether `obs` is a batch."""
    leaves, rows = [], set()
    for leaf in tree.observed:
        try:
            value = np.array(_picked(tree, leaf, obs), leaf.space.dtype)
        except (TypeError, ValueError, LookupError):
            raise InputError(
                f"act takes one observation or a batch, where {leaf.name} is in {leaf.space}, and "
                f"got {obs!r:.200}"
            ) from None
        if leaf.space.shape not in (value.shape, value.shape[1:]) or not value.size:
            raise InputError(
                f"{leaf.name} has shape {value.shape}; act takes one observation, where it has "
                f"shape {leaf.space.shape}, or a batch of them along a first axis"
            )
        if leaf.is_choice and leaf.outside(value).any():
            raise InputError(f"{leaf.name} is {value}, which is not in {leaf.space}")
        rows.add(value.shape[: value.ndim - len(leaf.space.shape)])
        leaves.append(value.reshape(-1, *leaf.space.shape))
    if len(rows) > 1:
        raise InputError("the parts of obs have first axes of different lengths; give one batch")
    (batch,) = rows
    if len(tree.leaves) > len(tree.observed):
        leaves.append(_mask(tree, actions, obs, mask, batch).reshape(len(leaves[0]), -1))
    elif mask is not None:
        raise InputError("this policy was trained without env.action_mask; leave action_mask out")
    return leaves, bool(batch)


def _picked(tree: SpaceTree, leaf: Leaf, obs: Any) -> Any:
    """A nested batch has arrays for leaves, as a vector environment gives it, or is a list."""
    if leaf.path and isinstance(obs, list) and isinstance(obs[0], Mapping | tuple):
        return [leaf.pick(one) for one in obs]
    if isinstance(tree.space, spaces.Tuple) and len(obs) != len(tree.space):
        raise ValueError
    return leaf.pick(obs)


def _mask(
    tree: SpaceTree, actions: Space[Any], obs: Any, mask: Any, batch: tuple[int, ...]
) -> np.ndarray:
    if mask is None and not is_in_observation(tree.space):
        raise InputError(
            "this policy was trained with env.action_mask, and would take illegal actions without "
            "it; call act(obs, action_mask=...)"
        )
    try:
        if mask is None and isinstance(obs, list):
            return np.stack([flat_mask(one[MASK], actions) for one in obs])
        return flat_mask(obs[MASK] if mask is None else mask, actions, batch)
    except ValueError as error:
        raise InputError(f"act got {error}") from None


def from_named_values(values: Mapping[str, Any], columns: Sequence[str], space: Space[Any]) -> Any:
    """The observation, or the batch of them, whose `columns` have these `values`.

    Names match as a table's do, in any letter case. Other names are passed over.
    """
    by_name = {"_".join(str(name).lower().split()): value for name, value in values.items()}
    missing = [name for name in columns if name not in by_name]
    if missing:
        raise InputError(
            f"act got no value for {', '.join(missing)}. The policy's inputs are "
            + ", ".join(columns)
        )
    shape = space.shape or ()
    try:
        parts = [np.asarray(by_name[name], float) for name in columns]
        if sum(part.size for part in parts) == math.prod(shape):
            return np.concatenate([part.ravel() for part in parts]).reshape(shape)
        rows = [part.reshape(len(part), -1) for part in parts]
        return np.hstack(rows).reshape(len(rows[0]), *shape)
    except (TypeError, ValueError):
        raise InputError(
            f"act takes {math.prod(shape)} numbers in {', '.join(columns)}, or equally long lists "
            f"of them, and got {values!r:.200}"
        ) from None
