"""Action masks, from the forms in which people give them to one flat array of booleans."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.spaces import option_counts
from rllib_lite.errors import InputError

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
        values = _joined(given, counts, rows)
        mask = values.astype(bool)
        is_sound = np.array_equal(mask, values)
    except (TypeError, ValueError, LookupError):
        is_sound = False
    if not is_sound:
        raise ValueError(f"the action mask {given!r:.120}; {wanted}")
    starts = np.cumsum([0, *counts[:-1]])
    if not (legal := np.logical_or.reduceat(mask, starts, -1)).all():
        where = f" for its entry {np.argwhere(~legal)[0][-1]}" * (len(counts) > 1)
        raise ValueError(f"a mask with no legal action{where}; allow one, or end the episode")
    return mask


def _joined(given: Any, counts: list[int], rows: tuple[int, ...]) -> np.ndarray:
    """In a batch, a list has a mask for each row, and a tuple an array for each choice."""
    if rows and isinstance(given, list):
        return np.stack([_joined(one, counts, ()) for one in given]).reshape(*rows, sum(counts))
    if (
        isinstance(given, tuple | list)
        and np.ndim(given[0]) > len(rows)
        and len(given) == len(counts)
    ):
        parts = [np.asarray(part) for part in given]
        if [part.shape for part in parts] != [(*rows, count) for count in counts]:
            raise ValueError
        return np.concatenate(parts, -1)
    if (values := np.asarray(given)).shape[: len(rows)] != rows:
        raise ValueError
    return values.reshape(*rows, sum(counts))
