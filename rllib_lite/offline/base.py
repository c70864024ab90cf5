"""What every kind of logs gives."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from rllib_lite.base.spaces import Spaces, SpaceTree, space_to_json
from rllib_lite.errors import InputError, counted, harmless

_log = logging.getLogger(__name__)
Ending = Literal["terminated", "truncated", "cut"]


@dataclass(frozen=True)
class Piece:
    """Steps of one episode with no gap between them: as a rule, all of it."""

    episode: int
    obs: list[np.ndarray]
    """Each leaf has one entry more than there are steps. An action mask is the last leaf."""
    actions: list[np.ndarray]
    rewards: np.ndarray
    end: Ending
    total: float | None
    """The episode's return, if it is logged from its start to its end."""
    where: Callable[[int], str]
    """Names the place of a step, for a message."""


@dataclass(frozen=True)
class Wanted:
    spaces: Spaces
    masks: bool
    rewards: bool


class Logs(Protocol):
    def digest(self) -> str:
        """Of the data, wherever it lies."""

    def spaces(self) -> Spaces: ...

    def pieces(self, wanted: Wanted, scratch: Path) -> Iterator[Piece]:
        """Holds little at a time. `scratch` is a file that it may write."""


def finding(count: int, noun: str, what: str, first: str, outcome: str) -> str:
    return harmless(f"offline.data has {counted(count, noun)} {what}, first at {first}{outcome}")


def warn(text: str) -> None:
    _log.warning("%s.", text)


def check_same_form(name: object, theirs: Spaces, wanted: Spaces) -> None:
    for kind, there, here in zip(("observation", "action"), theirs, wanted, strict=True):
        is_alike = _form(space_to_json(there)) == _form(space_to_json(here))
        if is_alike and kind == "action":  # Other bounds mean other units.
            bounds = {leaf.path: np.array(leaf.bounds) for leaf in SpaceTree(there).leaves}
            ours = SpaceTree(here).leaves
            is_alike = all(np.allclose(bounds[leaf.path], np.array(leaf.bounds)) for leaf in ours)
        if not is_alike:
            raise InputError(
                f"{name} has the {kind}_space {there}, and this run {here}; give data of the same "
                "environment, with the same wrappers"
            )


def _form(facts: object) -> object:
    if isinstance(facts, list):
        return [*map(_form, facts)]
    if isinstance(facts, dict) and facts["type"] == "Dict":  # Minari sorts the keys.
        return {key: _form(part) for key, part in facts["items"]}
    if isinstance(facts, dict):
        return {k: _form(v) for k, v in facts.items() if k not in ("low", "high", "dtype")}
    return facts
