"""Action masks, from the forms in which people give them to one flat array of booleans."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.spaces import is_maskable, option_counts
from rllib_lite.errors import InputError

MASK = "action_mask"
"""The key of the mask in a Dict observation."""


def mask_length(space: Space[Any]) -> int:
    """The number of entries in a flat mask for the action space `space`."""
    if not is_maskable(space):
        raise InputError(
            f"env.action_mask is for Discrete and MultiDiscrete actions, but action_space is "
            f"{space}; set env.action_mask=false"
        )
    return sum(option_counts(space))


def is_in_observation(space: Space[Any]) -> bool:
    """Whether the observation space `space` carries the action mask."""
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def flat_mask(raw_mask: object, space: Space[Any], rows: tuple[int, ...] = ()) -> np.ndarray:
    """Convert a user's mask to booleans of shape [*rows, options].

    Args:
        raw_mask: One array, or one array for each entry of a MultiDiscrete action.
        space: The action space.
        rows: The batch shape, which is empty for a single mask.

    Raises:
        ValueError: The mask has the wrong shape or values, or leaves no legal action.
    """
    # The common case, which comes at every step, and needs only a fifth of the time of the rest.
    if type(raw_mask) is np.ndarray and type(space) is spaces.Discrete and not rows:
        mask = raw_mask == 1
        if mask.shape == (space.n,) and 0 < np.count_nonzero(mask) == np.count_nonzero(raw_mask):
            return mask

    counts = option_counts(space)
    advice = f"give a true or false for each of the {sum(counts)} options of {space}"
    try:
        values = _as_one_array(raw_mask, counts, rows)
        mask = values.astype(bool)
        is_valid = np.array_equal(mask, values)
    except (TypeError, ValueError, LookupError):
        is_valid = False
    if not is_valid:
        raise ValueError(f"the action mask {raw_mask!r:.120}; {advice}")

    entry_starts = np.cumsum([0, *counts[:-1]])
    has_legal_option = np.logical_or.reduceat(mask, entry_starts, -1)
    if not has_legal_option.all():
        where = ""
        if len(counts) > 1:
            where = f" for its entry {np.argwhere(~has_legal_option)[0][-1]}"
        raise ValueError(f"a mask with no legal action{where}; allow one, or end the episode")
    return mask


def _as_one_array(raw_mask: Any, counts: list[int], rows: tuple[int, ...]) -> np.ndarray:
    """Join the parts of a mask into shape [*rows, options], or raise a ValueError.

    In a batch, a list has a mask for each row, and a tuple an array for each entry of the action.
    """
    if rows and isinstance(raw_mask, list):
        row_masks = [_as_one_array(row_mask, counts, ()) for row_mask in raw_mask]
        return np.stack(row_masks).reshape(*rows, sum(counts))

    has_array_per_entry = (
        isinstance(raw_mask, tuple | list)
        and np.ndim(raw_mask[0]) > len(rows)
        and len(raw_mask) == len(counts)
    )
    if has_array_per_entry:
        parts = [np.asarray(part) for part in raw_mask]
        if [part.shape for part in parts] != [(*rows, count) for count in counts]:
            raise ValueError
        return np.concatenate(parts, -1)

    values = np.asarray(raw_mask)
    if values.shape[: len(rows)] != rows:
        raise ValueError
    return values.reshape(*rows, sum(counts))
