"""Gymnasium spaces as flat lists of leaves, and as JSON. This module needs no torch.

A leaf is a part of a space that is neither a Dict nor a Tuple. Batches and networks handle one
array for each leaf, so nested observations need no special code there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.errors import InputError

Spaces = tuple[Space[Any], Space[Any]]
"""An observation space and an action space."""
SMALLEST_IMAGE_SIDE = 8
"""An array with a shorter side is not taken for an image."""
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_INFINITE_FROM = {"float32": 1e18, "float16": 65504, "int32": 2**31 - 1, "uint32": 2**32 - 1}
"""By dtype, the size from which a bound means "no bound". Environments often give the maximum."""


@dataclass(frozen=True)
class Leaf:
    """One array-valued part of a possibly nested space."""

    path: tuple[Any, ...]
    """The Dict keys and Tuple positions that lead to this leaf."""
    space: Any

    def key(self, field: str) -> tuple[str, ...]:
        """The key under which a batch stores this leaf of `field`, such as "obs"."""
        return (field, *map(str, self.path))

    def pick(self, value: Any) -> Any:
        """This leaf's part of `value`, which is a value of the whole space."""
        for part in self.path:
            value = value[part]
        return value

    def empty(self, *size: int) -> np.ndarray:
        """Zeros of this leaf's dtype, with shape [*size, *shape]."""
        return np.zeros((*size, *self.space.shape), self.space.dtype)

    @property
    def name(self) -> str:
        """The leaf's dotted name as an observation, such as "obs.price"."""
        return ".".join(self.key("obs"))

    @property
    def is_choice(self) -> bool:
        """Whether the leaf is discrete: anything but a Box."""
        return not isinstance(self.space, spaces.Box)

    @cached_property
    def bounds(self) -> tuple[np.ndarray | int, np.ndarray | int]:
        """The lowest and the highest value of each entry."""
        space = self.space
        if isinstance(space, spaces.Box):
            return space.low, space.high
        if isinstance(space, spaces.Discrete):
            return int(space.start), int(space.start) + int(space.n) - 1
        if isinstance(space, spaces.MultiDiscrete):
            return space.start, space.start + (space.nvec - 1)
        return 0, 1

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Which entries of `values`, [..., *shape], lie beyond the bounds."""
        low, high = self.bounds
        return (values < low) | (values > high)


class MaskLeaf(Leaf):
    """The legal actions, which travel as the last leaf of an observation. No network reads it."""

    def key(self, field: str) -> tuple[str, ...]:
        """The key of the mask that goes with the observation `field`."""
        if field == "final_obs":
            return ("final_action_mask",)
        return ("action_mask",)


class SpaceTree:
    """A space of any depth, whose values travel as one array per leaf.

    `mask` is the length of the action mask, or 0 if there is none.

    Attributes:
        observed: The leaves that a network reads.
        left_out: The leaves that no network can use, such as text.
        leaves: The observed leaves, followed by the mask's if there is one.
    """

    def __init__(self, space: Space[Any], mask: int = 0) -> None:
        self.space = space
        parts = list(_walk(space, ()))
        self.observed = tuple(leaf for leaf in parts if _is_usable(leaf.space))
        self.left_out = tuple(leaf for leaf in parts if not _is_usable(leaf.space))
        self.leaves = self.observed
        if mask:
            self.leaves += (MaskLeaf((), spaces.Box(0, 1, (mask,), np.bool_)),)
        if not self.observed:
            message = (
                f"observation_space is {space}; use Box, Discrete, MultiDiscrete or MultiBinary "
                "with at least one element, alone or inside Dict and Tuple"
            )
            if any(isinstance(leaf.space, spaces.Text) for leaf in parts):
                message += ". For text, set language.model"
            raise InputError(message)

    def flatten(self, value: Any) -> list[Any]:
        """The parts of `value`, one for each observed leaf."""
        return [leaf.pick(value) for leaf in self.observed]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Rebuild a value of the space from its leaves, with None for the parts left out."""
        if not self.leaves[0].path:  # The space is not nested.
            return leaves[0]
        return _build(self.space, iter(leaves))


def _is_usable(space: Space[Any]) -> bool:
    return isinstance(space, LEAF_SPACES) and 0 not in (space.shape or ())


def is_nested(space: Space[Any]) -> bool:
    """Whether `space` is a Dict or a Tuple."""
    return isinstance(space, spaces.Dict | spaces.Tuple)


def _walk(space: Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _walk(child, (*path, key))
    else:
        yield Leaf(path, space)


def _build(space: Space[Any], leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build(child, leaves) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build(child, leaves) for child in space.spaces)
    return next(leaves) if _is_usable(space) else None


def check_action_space(space: Space[Any]) -> None:
    """Raise an InputError unless a policy can produce every part of the action space."""
    parts = list(_walk(space, ()))
    if not parts or not all(_is_usable(leaf.space) for leaf in parts):
        raise InputError(
            f"action_space is {space}; use Discrete, MultiDiscrete, MultiBinary or Box, alone or "
            "inside Dict and Tuple"
        )


def finite_bounds(box: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two flat masks: the entries of a Box that have a finite lower bound, and an upper one."""
    infinite = _INFINITE_FROM.get(box.dtype.name, _INFINITE_FROM["float32"])
    has_low = box.low.astype(float).ravel() > -infinite
    has_high = box.high.astype(float).ravel() < infinite
    return has_low, has_high


def is_unbounded_box(space: object) -> bool:
    """Whether `space` is a Box in which no entry has a bound."""
    return isinstance(space, spaces.Box) and not np.any(finite_bounds(space))


def count_at_bounds(values: np.ndarray, box: Any) -> int:
    """How many entries of `values`, [n, *box.shape], are within 1% of the range from a bound."""
    has_low, has_high = finite_bounds(box)
    low = np.where(has_low, box.low.ravel(), -np.inf)
    high = np.where(has_high, box.high.ravel(), np.inf)
    margin = np.where(has_low & has_high, 0.01 * (high - low), 0)
    rows = values.reshape(-1, len(low))
    return int(np.count_nonzero((rows <= low + margin) | (rows >= high - margin)))


def option_counts(space: Any) -> list[int]:
    """The number of options of each entry of a MultiDiscrete, or of a Discrete's only entry."""
    return np.ravel(space.nvec if space.shape else space.n).tolist()


def is_maskable(action_space: Space[Any]) -> bool:
    """Whether an action mask can rule out actions of `action_space`."""
    return isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)


def stack_actions(actions: Sequence[Any]) -> np.ndarray:
    """Stack the actions of the environment slots. Dicts and tuples go into an array of objects."""
    if isinstance(actions[0], dict | tuple):
        return np.fromiter(actions, object, len(actions))
    return np.array(actions)


def space_to_json(space: Any) -> dict[str, Any]:
    """Describe `space` in JSON values, for `space_from_json`. Unusable parts lose their type."""
    if isinstance(space, spaces.Dict):
        items = [[key, space_to_json(child)] for key, child in space.items()]
        return {"type": "Dict", "items": items}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
    if not _is_usable(space):
        return {"type": "Unused"}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "low": _bound_to_json(space.low),
            "high": _bound_to_json(space.high),
            "dtype": dtype,
        }
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    return {
        "type": "MultiDiscrete",
        "n": space.nvec.tolist(),
        "start": space.start.tolist(),
        "dtype": dtype,
    }


def _bound_to_json(values: np.ndarray) -> list[str]:
    """A Box's bound as strings, since JSON has no infinity."""
    flat = values.reshape(-1)
    if (flat == flat[0]).all():  # One entry stands for all, which keeps an image's bound short.
        flat = flat[:1]
    if flat.dtype == bool:
        flat = flat.astype(int)
    return [repr(value) for value in flat.tolist()]


def _bound_from_json(texts: list[str], dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
    parse = float if dtype.kind == "f" else int
    values = np.array([parse(text) for text in texts], dtype)
    return np.resize(values, shape)


def space_from_json(stored: dict[str, Any]) -> Space[Any]:
    """Rebuild the space that `space_to_json` described."""
    match stored["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(child)) for key, child in stored["items"]])
        case "Tuple":
            return spaces.Tuple(space_from_json(child) for child in stored["items"])
        case "Unused":
            return spaces.Text(1)  # Any space that is left out will do.
        case "MultiBinary":
            shape = stored["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Discrete":
            return spaces.Discrete(stored["n"], start=stored["start"], dtype=stored["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
    dtype = np.dtype(stored["dtype"])
    low = _bound_from_json(stored["low"], dtype, stored["shape"])
    high = _bound_from_json(stored["high"], dtype, stored["shape"])
    return spaces.Box(low, high, tuple(stored["shape"]), dtype.type)


def is_image(space: Space[Any]) -> bool:
    """Whether `space` holds pixels: bytes with two or more axes, or a picture of unit floats."""
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return False
    if space.dtype == np.uint8:
        return len(space.shape) > 2 or min(space.shape) >= SMALLEST_IMAGE_SIDE
    has_unit_range = space.low.min() >= -1 and space.high.max() <= 1
    return bool(has_image_shape(space) and has_unit_range)


def has_image_shape(space: Space[Any]) -> bool:
    """Whether a CNN can take `space`: a Box of rank 3, with its channels first or last."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3:
        return False
    first, middle, last = space.shape
    other_side = max(first, last)  # The shorter of the two outer axes holds the channels.
    return min(middle, other_side) >= SMALLEST_IMAGE_SIDE
