"""The interface that every reader of logged steps has, and the messages and checks they share.

A reader of a run, a Minari data set or a table is a `Logs`. It yields trajectory segments, each
a `Piece`, which `importing.py` checks and stores.
"""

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
"""How a segment ends. "cut" means that the log stops or has a gap, though the episode went on."""


@dataclass(frozen=True)
class Piece:
    """A trajectory segment: steps of one episode with no gap between them, as a rule all of it."""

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
    split_key: int | None = None
    """Decides whether the episode is held out, and stays the same as the log grows. None stands
    for `episode`."""


@dataclass(frozen=True)
class LogRequirements:
    """What the run needs of the logs."""

    spaces: Spaces
    masks: bool
    """Whether each observation must come with an action mask."""
    rewards: bool
    """Whether the algorithm needs rewards."""
    bounds_are_guessed: bool = False
    """Whether the actions' bounds are only the extremes of a log, and no environment's limits."""


class Logs(Protocol):
    """A reader of one entry of `offline.data`."""

    def digest(self) -> str:
        """A digest of the data, which does not depend on where it lies."""

    def spaces(self) -> Spaces:
        """The observation space and the action space of the logged steps."""

    def pieces(self, wanted: LogRequirements, scratch: Path) -> Iterator[Piece]:
        """Yield the segments, holding few at a time. `scratch` is a file that may be written."""


def finding(count: int, noun: str, what: str, first: str, outcome: str) -> str:
    """A message such as "offline.data has 3 rows out of order, first at a.csv, line 7; sort them".

    Args:
        count: How many cases there are.
        noun: What is counted, in the singular.
        what: What is wrong with them.
        first: The place of the first case.
        outcome: The way out or the consequence, beginning with its punctuation.
    """
    return harmless(f"offline.data has {counted(count, noun)} {what}, first at {first}{outcome}")


def warn(text: str) -> None:
    """Log a warning, with a full stop added."""
    _log.warning("%s.", text)


def check_same_form(name: object, logged_spaces: Spaces, run_spaces: Spaces) -> None:
    """Refuse the logs called `name` unless their spaces have the structure and shapes of the run's.

    Dtypes and the observation's bounds may differ. The action's may not, since other bounds mean
    other units.
    """
    kinds = ("observation", "action")
    for kind, logged_space, run_space in zip(kinds, logged_spaces, run_spaces, strict=True):
        is_alike = _form(space_to_json(logged_space)) == _form(space_to_json(run_space))
        if is_alike and kind == "action":
            is_alike = _have_same_bounds(SpaceTree(logged_space), SpaceTree(run_space))
        if not is_alike:
            raise InputError(
                f"{name} has the {kind}_space {logged_space}, and this run {run_space}; give data "
                "of the same environment, with the same wrappers"
            )


def _have_same_bounds(logged_tree: SpaceTree, run_tree: SpaceTree) -> bool:
    logged_bounds = {leaf.path: np.array(leaf.bounds) for leaf in logged_tree.leaves}
    return all(
        np.allclose(logged_bounds[leaf.path], np.array(leaf.bounds)) for leaf in run_tree.leaves
    )


def _form(description: object) -> object:
    """A space's JSON description without its bounds, its dtypes and the order of its keys."""
    if isinstance(description, list):
        return [_form(part) for part in description]
    if not isinstance(description, dict):
        return description
    if description["type"] == "Dict":  # Minari sorts the keys.
        return {key: _form(part) for key, part in description["items"]}
    return {
        key: _form(part) for key, part in description.items() if key not in ("low", "high", "dtype")
    }
