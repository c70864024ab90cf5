"""Checking what a user passes to `Policy.act`, and turning it into the arrays that a policy takes.

A policy takes one array for each leaf of its observation space, and then the action mask, if it
has one. A user may pass one observation, a batch of them, or values by the names of columns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.masks import MASK, flat_mask, is_in_observation
from rllib_lite.base.spaces import Leaf, SpaceTree
from rllib_lite.errors import InputError


def checked_leaves(
    tree: SpaceTree, action_space: Space[Any], obs: Any, mask: Any
) -> tuple[list[np.ndarray], bool]:
    """The leaves of `obs`, each [n, ...], and whether `obs` is a batch.

    Args:
        tree: The policy's observation space, with a last leaf for the mask if it has one.
        action_space: The space whose options the mask allows or rules out.
        obs: One observation or a batch, as the user gave it.
        mask: The user's `action_mask`, or None.
    """
    leaves = []
    batch_shapes = set()
    for leaf in tree.observed:
        value = _checked_value(tree, leaf, obs)
        batch_shapes.add(value.shape[: value.ndim - len(leaf.space.shape)])
        leaves.append(value.reshape(-1, *leaf.space.shape))
    if len(batch_shapes) > 1:
        raise InputError("the parts of obs have first axes of different lengths; give one batch")
    (batch_shape,) = batch_shapes

    is_masked = len(tree.leaves) > len(tree.observed)
    if is_masked:
        masks = _checked_mask(tree, action_space, obs, mask, batch_shape)
        leaves.append(masks.reshape(len(leaves[0]), -1))
    elif mask is not None:
        raise InputError("this policy was trained without env.action_mask; leave action_mask out")
    return leaves, batch_shape != ()


def _checked_value(tree: SpaceTree, leaf: Leaf, obs: Any) -> np.ndarray:
    """One leaf of `obs` as an array, with a batch axis only if `obs` has one."""
    try:
        value = np.array(_pick(tree, leaf, obs), leaf.space.dtype)
    except (TypeError, ValueError, LookupError):
        if isinstance(tree.space, spaces.Dict) and not isinstance(obs, Mapping | list):
            keys = ", ".join(map(str, tree.space))
            raise InputError(
                f"act takes a dict with the keys {keys}, and got {obs!r:.200}"
            ) from None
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
    return value


def _pick(tree: SpaceTree, leaf: Leaf, obs: Any) -> Any:
    """The part of `obs` that `leaf` names.

    A batch of nested observations is either a list of them, or has arrays for leaves, as a vector
    environment gives it.
    """
    if leaf.path and isinstance(obs, list) and isinstance(obs[0], Mapping | tuple):
        return [leaf.pick(observation) for observation in obs]
    if isinstance(tree.space, spaces.Tuple) and len(obs) != len(tree.space):
        raise ValueError
    return leaf.pick(obs)


def _checked_mask(
    tree: SpaceTree, action_space: Space[Any], obs: Any, mask: Any, batch_shape: tuple[int, ...]
) -> np.ndarray:
    """The flat action mask: `mask` if the user gave one, and otherwise the one inside `obs`."""
    if mask is None and not is_in_observation(tree.space):
        raise InputError(
            "this policy was trained with env.action_mask, and would take illegal actions without "
            "it; call act(obs, action_mask=...)"
        )
    try:
        if mask is not None:
            return flat_mask(mask, action_space, batch_shape)
        if isinstance(obs, list):
            return np.stack([flat_mask(observation[MASK], action_space) for observation in obs])
        return flat_mask(obs[MASK], action_space, batch_shape)
    except ValueError as error:
        raise InputError(f"act got {error}") from None


def from_named_values(values: Mapping[str, Any], columns: Sequence[str], space: Space[Any]) -> Any:
    """The observation, or the batch of them, whose `columns` have these `values`.

    Names match as a table's do, in any letter case. Other names are passed over.
    """
    # Keep this equal to `plain` in offline/column_names.py, which this package may not import.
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
        is_one_observation = sum(part.size for part in parts) == math.prod(shape)
        if is_one_observation:
            return np.concatenate([part.ravel() for part in parts]).reshape(shape)
        rows = [part.reshape(len(part), -1) for part in parts]
        return np.hstack(rows).reshape(len(rows[0]), *shape)
    except (TypeError, ValueError):
        raise InputError(
            f"act takes {math.prod(shape)} numbers in {', '.join(columns)}, or equally long lists "
            f"of them, and got {values!r:.200}"
        ) from None
