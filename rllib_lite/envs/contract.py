"""Checking what an environment returns against Gymnasium's API and against its declared spaces.

NumPy would broadcast a wrong shape and wrap a wrong integer without a word.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_lite.base.spaces import Leaf
from rllib_lite.errors import InputError

RESULTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}
"""The parts of what each method of an environment returns."""
PLAIN_NUMBERS = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.bool_))
"""The usual types of rewards and flags, which need no closer look."""
Info = Mapping[str, Any]


class ContractViolation(Exception):
    """An environment's result breaks the contract.

    The message goes on from "the environment's step", as in "gave the reward None". The caller
    that knows the episode turns it into an `InputError` with `in_episode`.
    """

    def in_episode(self, method: str, name: str, step: int) -> InputError:
        """The error to show the user.

        Args:
            method: What gave the result, such as "reset" or "step".
            name: The episode's seed and problem, from `episode_name`.
            step: The step's number, counted from 1, or 0 for the reset.
        """
        when = f"step {step} of the episode" if step else "the episode"
        return InputError(f"the environment's {method} {self}. That was in {when} with {name}")


def as_number(value: Any) -> float | None:
    """The float in a scalar of any library, or in an array of one element. Otherwise None."""
    if type(value) in PLAIN_NUMBERS or isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "item") and set(getattr(value, "shape", [0])) <= {1}:
        return as_number(value.item())
    return None


def number(name: str, value: object) -> float:
    """`value` as a float. If it is not one number, it is refused under `name`."""
    scalar = as_number(value)
    if scalar is None:
        raise ContractViolation(f"gave the {name} {value!r:.80}; give one number")
    return scalar


def unpacked(method: str, result: object) -> tuple[Any, ...]:
    """The parts of what `method` returned, with an empty `info` for None."""
    names = RESULTS[method]
    if isinstance(result, tuple) and len(result) == len(names):
        if isinstance(result[-1], dict | Mapping):
            return result
        if result[-1] is None:
            return (*result[:-1], {})
    raise ContractViolation(
        f"returned {result!r:.200}; return ({', '.join(names)}), where info is a dict"
    )


def observed(leaf: Leaf, obs: object) -> np.ndarray:
    """Pick the array for one `leaf` of the observation space out of `obs`, and check it."""
    try:
        return checked(leaf, np.asarray(leaf.pick(obs)))
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise _space_breach(leaf, "missing, or no array") from None


def checked(leaf: Leaf, value: np.ndarray) -> np.ndarray:
    """Return `value`, or refuse it if storing it as its space says would change its meaning.

    The values of a Box may lie beyond its bounds.
    """
    space = leaf.space
    if value.shape != space.shape or value.dtype.kind not in "biuf":
        raise _space_breach(leaf, f"of shape {value.shape} and dtype {value.dtype}")
    if value.dtype != space.dtype and space.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            if not np.array_equal(value.astype(space.dtype), value):
                printed = np.array2string(value, threshold=8)
                raise _space_breach(leaf, f"{printed}, of dtype {value.dtype}")
    if leaf.is_choice and np.count_nonzero(leaf.outside(value)):
        raise _space_breach(leaf, np.array2string(value, threshold=8))
    return value


def _space_breach(leaf: Leaf, description: str) -> ContractViolation:
    return ContractViolation(
        f"gave an observation whose {leaf.name} is {description}, "
        f"but observation_space says {leaf.space}"
    )
