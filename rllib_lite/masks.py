"""Action masks, from the forms in which people give them to one flat array of booleans."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.errors import InputError
from rllib_lite.spaces import option_counts

MASK = "action_mask"


def mask_length(space: Space[Any]) -> int:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise InputError(
            f"env.action_mask is for Discrete and MultiDiscrete actions, but action_space is "
            f"{space}; set env.action_mask=false"
        )
    return sum(option_counts(space))


def is_in_observation(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Dict) and MASK in space.spaces


def flat_mask(given: object, space: Space[Any], rows: tuple[int, ...] = ()) -> np.ndarray:
    """[*rows, options], from one array or one for each choice. A ValueError says what is wrong."""
    counts = option_counts(space)
    wanted = f"give a true or false for each of the {sum(counts)} options of {space}"
    try:
        if isinstance(given, tuple | list) and np.ndim(given[0]) > len(rows) and space.shape:
            given = np.concatenate([np.reshape(part, (*rows, -1)) for part in given], -1)
        values = np.asarray(given).reshape(*rows, sum(counts))
        mask = values.astype(bool)
        is_sound = not isinstance(given, Mapping) and np.array_equal(mask, values)
    except (TypeError, ValueError, LookupError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"the action mask {given!r:.120}; {wanted}")
    starts = np.cumsum([0, *counts[:-1]])
    if not (legal := np.logical_or.reduceat(mask, starts, -1)).all():
        where = f" for its entry {np.argwhere(~legal)[0][-1]}" * (len(counts) > 1)
        raise ValueError(f"a mask with no legal action{where}; allow one, or end the episode")
    return mask
