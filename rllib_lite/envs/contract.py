"""Holding what an environment returns to Gymnasium's contract and to its own spaces.

NumPy would broadcast a wrong shape and wrap a wrong integer without a word.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_lite.base.spaces import Leaf
from rllib_lite.errors import InputError

RESULTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}
PLAIN_NUMBERS = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.bool_))
"""The usual types of rewards and flags, which need no closer look."""
Info = Mapping[str, Any]


class Breach(Exception):
    """What is wrong with a result. Whoever knows the episode makes an `InputError` of it."""

    def in_episode(self, method: str, name: str, step: int) -> InputError:
        when = f"step {step} of the episode" if step else "the episode"
        return InputError(f"the environment's {method} {self}. That was in {when} with {name}")


def as_number(value: object) -> float | None:
    """A scalar of any library, or an array of one element. None for anything else."""
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if hasattr(value, "item") and set(getattr(value, "shape", [0])) <= {1}:
        return as_number(value.item())
    return None


def number(name: str, value: object) -> float:
    if (found := as_number(value)) is None:
        raise Breach(f"gave the {name} {value!r:.80}; give one number")
    return found


def unpacked(method: str, result: object) -> tuple[Any, ...]:
    """The parts of what `method` returned, with an empty `info` for None."""
    names = RESULTS[method]
    if isinstance(result, tuple) and len(result) == len(names):
        if isinstance(result[-1], dict | Mapping):
            return result
        if result[-1] is None:
            return (*result[:-1], {})
    raise Breach(f"returned {result!r:.200}; return ({', '.join(names)}), where info is a dict")


def observed(leaf: Leaf, obs: object) -> np.ndarray:
    """The part of `obs` that is `leaf`, checked."""
    try:
        return checked(leaf, np.asarray(leaf.pick(obs)))
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise _outside(leaf, "missing, or no array") from None


def checked(leaf: Leaf, value: np.ndarray) -> np.ndarray:
    """`value`, if it keeps its meaning when stored as the space says. A Box may pass its bounds."""
    space = leaf.space
    if value.shape != space.shape or value.dtype.kind not in "biuf":
        raise _outside(leaf, f"of shape {value.shape} and dtype {value.dtype}")
    if value.dtype != space.dtype and space.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            if not np.array_equal(value.astype(space.dtype), value):
                raise _outside(
                    leaf, f"{np.array2string(value, threshold=8)}, of dtype {value.dtype}"
                )
    if leaf.is_choice and np.count_nonzero(leaf.outside(value)):
        raise _outside(leaf, np.array2string(value, threshold=8))
    return value


def _outside(leaf: Leaf, found: str) -> Breach:
    return Breach(
        f"gave an observation whose {leaf.name} is {found}, but observation_space says {leaf.space}"
    )
