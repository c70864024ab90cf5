"""A table of logged steps. Its values wait in a file while its rows are put in order."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.config.offline import OfflineConfig, SpaceConfig
from rllib_lite.errors import InputError
from rllib_lite.logs.base import Piece, Wanted, finding, warn
from rllib_lite.logs.blocks import Block, Blocks
from rllib_lite.logs.columns import VECTORS, find_roles
from rllib_lite.logs.ordering import Ordering, Rows, Stretch
from rllib_lite.problems.data_set import DataSet
from rllib_lite.spaces import Spaces, is_nested

_FLAGS = ("terminated", "truncated", "done")
_MOST_CHOICES = 1000
Values = dict[str, np.ndarray]
"""By role, each [rows, width]."""


class TableLogs:
    def __init__(self, data_set: DataSet, settings: OfflineConfig) -> None:
        self._data_set, self._settings, self._name = data_set, settings, data_set.name
        self._widths: dict[str, int] = {}

    def digest(self) -> str:
        return self._data_set.digest()

    def spaces(self) -> Spaces:
        roles, settings = self._roles(("obs", "action")), self._settings
        low, high, is_whole = np.inf, -np.inf, True
        for block in self._blocks:
            values = self._values(block, {role: roles[role] for role in ("obs", "action")})
            if settings.action_space:
                break
            taken = values["action"][np.isfinite(values["action"]).all(1)]
            low = np.minimum(low, taken.min(0, initial=np.inf))
            high = np.maximum(high, taken.max(0, initial=-np.inf))
            is_whole &= bool((taken == taken.round()).all())
        width, entries = values["obs"].shape[1], values["action"].shape[1]
        seen = spaces.Box(-np.inf, np.inf, (width,))
        observation = (
            _given(settings.observation_space, width) if settings.observation_space else seen
        )
        if settings.action_space:
            return observation, _given(settings.action_space, entries)
        if not np.isfinite(low).all():
            raise InputError(f"{self._name} has no row with an action; check offline.columns")
        action: Space[Any] = spaces.Box(np.float32(low), np.float32(high))
        if is_whole and entries == 1 and 0 <= np.min(low) <= np.max(high) < _MOST_CHOICES:
            action = spaces.Discrete(int(np.max(high)) + 1)
        warn(f"The actions of {self._name} look like {action}. If not, set offline.action_space")
        return observation, action

    def pieces(self, wanted: Wanted, scratch: Path) -> Iterator[Piece]:
        if wanted.masks or any(map(is_nested, wanted.spaces)):
            raise InputError(
                "a table gives neither action masks nor Dict or Tuple spaces; flatten those with a "
                "wrapper, or give a run directory"
            )
        roles = self._roles(("obs", "action", *["reward"] * wanted.rewards))
        self._say_what_is_assumed(set(roles))
        obs, action = (math.prod(space.shape or ()) for space in wanted.spaces)
        widths = {"obs": obs, "action": action, "reward": 1, "next_obs": obs}
        widths = {role: width for role, width in widths.items() if role in roles}
        rows, lines = self._spill(roles, widths, scratch)
        records = np.memmap(scratch, [(role, float, (size,)) for role, size in widths.items()], "r")

        def place(number: int) -> str:
            return self._blocks.place(rows.file[number], lines[number])

        jumps: list[int] = []
        for stretch in Ordering(set(roles), place).stretches(rows):
            for own in _without_jumps(np.asarray(records), stretch, jumps):
                yield _piece(np.asarray(records), own, wanted.spaces, place)
        if jumps:
            what = "whose next_obs is not the next row's obs"
            warn(finding(len(jumps), "row", what, place(min(jumps)), ". The episode is cut there"))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._data_set)

    def _roles(self, required: tuple[str, ...]) -> dict[str, list[str]]:
        return find_roles(self._name, self._blocks.names(), self._settings.columns, required)

    def _say_what_is_assumed(self, roles: set[str]) -> None:
        if "episode" not in roles:
            warn(
                f"{self._name} has no column episode, so each row is taken to follow the one above "
                "until an episode ends. If it has one, name it in offline.columns.episode"
            )
        if not roles & set(_FLAGS):
            warn(
                f"{self._name} has no column terminated, so all episodes count as ended by a time "
                "limit. If it has one, name it in offline.columns.terminated"
            )
        elif roles & set(_FLAGS) == {"done"}:
            warn(
                f"Where {self._name} says done, the episode counts as terminated. If that is a "
                "time limit, name the column in offline.columns.truncated"
            )

    def _values(self, block: Block, roles: dict[str, list[str]]) -> Values:
        found = {}
        for role, names in roles.items():
            parts = []
            for name in names:
                width = self._widths.get(name) if role in VECTORS else 1
                parts.append(self._blocks.numbers(block, name, width, role == "step"))
                self._widths[name] = parts[-1].shape[1]
            found[role] = np.hstack(parts)
        return found

    def _spill(
        self, roles: dict[str, list[str]], widths: dict[str, int], scratch: Path
    ) -> tuple[Rows, np.ndarray]:
        """Write the values to `scratch`. Returns the rest of each row, and its line."""
        labels: dict[object, int] = {None: 0}
        kept = []
        with scratch.open("wb") as file:
            for block in self._blocks:
                values = self._values(block, {r: own for r, own in roles.items() if r != "episode"})
                for role in (role for role in widths if values[role].shape[1] != widths[role]):
                    raise InputError(
                        f"the {role} of {self._name} has {values[role].shape[1]} numbers, in "
                        f"{', '.join(roles[role]):.200}, and its space {widths[role]}; correct "
                        f"offline.columns.{role}"
                    )
                file.write(np.hstack([values[role] for role in widths]).tobytes())
                count = len(block.lines)
                cells = block.columns.get(roles.get("episode", [""])[0], [None] * count)
                cells = cells if isinstance(cells, list) else cells.to_pylist()
                episodes = [labels.setdefault(_label(cell), len(labels)) for cell in cells]
                steps, has = values.get("step", np.zeros((count, 1)))[:, 0], _present(values)
                known = has["obs"], has["action"], np.all([has[role] for role in widths], 0)
                flags = _endings(values, count)
                kept.append(
                    (
                        block.lines,
                        np.full(count, block.file, np.int32),
                        episodes,
                        steps,
                        *flags,
                        *known,
                    )
                )
        lines, files, codes, *rest = map(np.concatenate, zip(*kept, strict=True))
        ranks = np.full(len(labels), np.nan)
        ordered = sorted([*labels][1:], key=lambda label: (isinstance(label, str), label))
        ranks[[labels[label] for label in ordered]] = range(len(ordered))
        return Rows(np.arange(len(lines)), files, ranks[codes], *rest), lines


def _present(values: Values) -> Values:
    return {role: np.asarray(np.isfinite(own).all(1)) for role, own in values.items()}


def _endings(values: Values, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Terminated and truncated. `done` is whichever of them the table does not have."""
    terminated, truncated, done = (
        np.nan_to_num(values.get(role, np.zeros((count, 1)))[:, 0]) != 0 for role in _FLAGS
    )
    return (
        (terminated, truncated | done) if "terminated" in values else (done & ~truncated, truncated)
    )


def _label(cell: object) -> object:
    if isinstance(cell, int | float):
        return cell if math.isfinite(cell) else None
    return None if cell is None or str(cell).strip().lower() in ("", "nan") else str(cell)


def _given(space: SpaceConfig, width: int) -> Space[Any]:
    if space.n:
        return spaces.Discrete(space.n)
    try:
        low, high = (np.full(width, own, np.float32) for own in (space.low, space.high))
        return spaces.Box(low, high)
    except ValueError:
        raise InputError(
            f"a space of offline goes from {space.low} to {space.high}, and the table has {width} "
            "numbers for it; give one bound for all or for each, with low below high"
        ) from None


def _without_jumps(records: np.ndarray, stretch: Stretch, jumps: list[int]) -> Iterator[Stretch]:
    """Steps are missing wherever a row's `next_obs` is not what the following row begins with."""
    steps, cuts = stretch.steps, np.zeros(0, int)
    if "next_obs" in (records.dtype.names or ()):
        pair = records["next_obs"][steps[:-1]], records["obs"][steps[1:]]
        cuts = np.flatnonzero(~np.isclose(*pair, 1e-4, 1e-6).all(1))
    jumps += steps[cuts].tolist()
    *before, last = np.split(steps, cuts + 1)
    yield from (Stretch(own, None, "cut", False) for own in before)
    yield stretch._replace(steps=last, is_whole=stretch.is_whole and not before)


def _piece(
    records: np.ndarray, stretch: Stretch, both: Spaces, place: Callable[[int], str]
) -> Piece:
    steps, after, roles = stretch.steps, stretch.after, records.dtype.names or ()
    own, following = records[steps], records[steps[-1] if after is None else after]
    final = own["next_obs"][-1] if "next_obs" in roles else following["obs"]
    rewards = own["reward"][:, 0] if "reward" in roles else np.zeros(len(own))
    total = rewards.sum() + (
        np.nansum(following["reward"]) if "reward" in roles and after is not None else 0
    )
    return Piece(
        [np.vstack([own["obs"], final]).reshape(-1, *both[0].shape or ())],
        [own["action"].reshape(-1, *both[1].shape or ())],
        rewards,
        stretch.end,
        total if stretch.is_whole else None,
        lambda step: place(steps[min(step, len(steps) - 1)]),
    )
