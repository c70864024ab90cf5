"""Gymnasium spaces as flat lists of leaves, and as JSON. Needs no torch."""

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
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ENDLESS = {"float32": 1e18, "float16": 65504, "int32": 2**31 - 1, "uint32": 2**32 - 1}
"""From which size a bound stands for infinity, as its dtype's largest value often does."""


@dataclass(frozen=True)
class Leaf:
    path: tuple[Any, ...]
    """The Dict keys and Tuple positions that lead to it."""
    space: Any

    def key(self, field: str) -> tuple[str, ...]:
        """Where a batch keeps this leaf of `field`."""
        return (field, *map(str, self.path))

    def pick(self, value: Any) -> Any:
        for part in self.path:
            value = value[part]
        return value

    def empty(self, *size: int) -> np.ndarray:
        return np.zeros((*size, *self.space.shape), self.space.dtype)

    @property
    def name(self) -> str:
        return ".".join(self.key("obs"))

    @property
    def is_choice(self) -> bool:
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
        return ("final_action_mask" if field == "final_obs" else "action_mask",)


class SpaceTree:
    """A space of any depth, whose values travel as one array per leaf.

    Parts that no network can use, such as text, are `left_out`. `mask` is a mask's length.
    """

    def __init__(self, space: Space[Any], mask: int = 0) -> None:
        self.space, parts = space, list(_walk(space, ()))
        self.observed = tuple(leaf for leaf in parts if _is_usable(leaf.space))
        self.left_out = tuple(leaf for leaf in parts if not _is_usable(leaf.space))
        masks = [MaskLeaf((), spaces.Box(0, 1, (mask,), np.bool_))] if mask else []
        self.leaves = (*self.observed, *masks)
        if not self.observed:
            raise InputError(
                f"observation_space is {space}; use Box, Discrete, MultiDiscrete or MultiBinary "
                "with at least one element, alone or inside Dict and Tuple"
                + ". For text, set language.model"
                * any(isinstance(leaf.space, spaces.Text) for leaf in parts)
            )

    def flatten(self, value: Any) -> list[Any]:
        return [leaf.pick(value) for leaf in self.observed]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Dicts and tuples in the shape of the space, with None for what is left out."""
        return _build(self.space, iter(leaves)) if self.leaves[0].path else leaves[0]


def _is_usable(space: Space[Any]) -> bool:
    return isinstance(space, LEAF_SPACES) and 0 not in (space.shape or ())


def is_nested(space: Space[Any]) -> bool:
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
    if not (parts := list(_walk(space, ()))) or not all(_is_usable(leaf.space) for leaf in parts):
        raise InputError(
            f"action_space is {space}; use Discrete, MultiDiscrete, MultiBinary or Box, alone or "
            "inside Dict and Tuple"
        )


def real_bounds(box: Any) -> tuple[np.ndarray, np.ndarray]:
    """Which entries have a lower bound, and which an upper one."""
    endless = _ENDLESS.get(box.dtype.name, _ENDLESS["float32"])
    return box.low.astype(float).ravel() > -endless, box.high.astype(float).ravel() < endless


def is_unbounded_box(space: object) -> bool:
    """Whether `space` is a Box in which no entry has a bound."""
    return isinstance(space, spaces.Box) and not np.any(real_bounds(space))


def count_at_bounds(values: np.ndarray, box: Any) -> int:
    """How many entries of `values`, [n, *box.shape], are within 1% of the range from a bound."""
    has_low, has_high = real_bounds(box)
    low = np.where(has_low, box.low.ravel(), -np.inf)
    high = np.where(has_high, box.high.ravel(), np.inf)
    margin = np.where(has_low & has_high, 0.01 * (high - low), 0)
    rows = values.reshape(-1, len(low))
    return int(np.count_nonzero((rows <= low + margin) | (rows >= high - margin)))


def option_counts(space: Any) -> list[int]:
    """For each choice in a Discrete or MultiDiscrete."""
    return np.ravel(space.nvec if space.shape else space.n).tolist()


def side_by_side(actions: Sequence[Any]) -> np.ndarray:
    """One action for each slot. Dicts and tuples stay what they are."""
    if isinstance(actions[0], dict | tuple):
        return np.fromiter(actions, object, len(actions))
    return np.array(actions)


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, space_to_json(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
    if not _is_usable(space):
        return {"type": "Unused"}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    facts: dict[str, Any] = {"dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", "shape": list(space.shape), **bounds, **facts}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **facts}
    return {
        "type": "MultiDiscrete",
        "n": space.nvec.tolist(),
        "start": space.start.tolist(),
        **facts,
    }


def _bound(values: np.ndarray) -> list[str]:
    """As text, since JSON has no infinity; one entry where all are equal, as for an image."""
    flat = values.reshape(-1)
    flat = flat[:1] if (flat == flat[0]).all() else flat
    return [repr(value) for value in (flat.astype(int) if flat.dtype == bool else flat).tolist()]


def space_from_json(facts: dict[str, Any]) -> Space[Any]:
    match facts["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(child)) for key, child in facts["items"]])
        case "Tuple":
            return spaces.Tuple(space_from_json(child) for child in facts["items"])
        case "Unused":
            return spaces.Text(1)  # Any space that is left out will do.
        case "MultiBinary":
            shape = facts["shape"]
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        case "Discrete":
            return spaces.Discrete(facts["n"], start=facts["start"], dtype=facts["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(facts["n"], facts["dtype"], start=facts["start"])
    dtype = np.dtype(facts["dtype"])
    number = float if dtype.kind == "f" else int
    low, high = (
        np.resize(np.array([number(text) for text in facts[side]], dtype), facts["shape"])
        for side in ("low", "high")
    )
    return spaces.Box(low, high, tuple(facts["shape"]), dtype.type)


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
    return min(middle, max(first, last)) >= SMALLEST_IMAGE_SIDE
