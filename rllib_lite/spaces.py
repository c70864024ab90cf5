"""Gymnasium spaces as flat lists of leaves, and as JSON. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.errors import InputError

LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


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


class SpaceTree:
    """An observation space of any depth, whose values travel as one array per leaf."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves = tuple(_walk(space, ()))
        if not self.leaves:
            raise InputError(f"the observation space {space} holds nothing to observe")

    def flatten(self, value: Any) -> list[Any]:
        return [leaf.pick(value) for leaf in self.leaves]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Dicts and tuples in the shape of the space, holding `leaves`."""
        return _build(self.space, iter(leaves)) if self.leaves[0].path else leaves[0]


def _walk(space: Space[Any], path: tuple[Any, ...]) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _walk(child, (*path, key))
    elif isinstance(space, LEAF_SPACES) and 0 not in (space.shape or ()):
        yield Leaf(path, space)
    else:
        where = "".join(f"[{part!r}]" for part in path)
        raise InputError(
            f"observation_space{where} is {space}; use Box, Discrete, MultiDiscrete or "
            "MultiBinary with at least one element, alone or inside Dict and Tuple"
            + ". For text, set language.model"
            * isinstance(space, spaces.Text)
        )


def _build(space: Space[Any], leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _build(child, leaves) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build(child, leaves) for child in space.spaces)
    return next(leaves)


def check_action_space(space: Space[Any]) -> None:
    if not isinstance(space, LEAF_SPACES):
        raise InputError(
            f"action_space is {space}; use Discrete, MultiDiscrete, MultiBinary or Box"
        )


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, space_to_json(v)] for k, v in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space.spaces]}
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
