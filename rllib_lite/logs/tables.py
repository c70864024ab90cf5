"""A table of logged steps. Its values wait in a file while its rows are put in order."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.config.offline import OfflineConfig, SpaceConfig
from rllib_lite.errors import InputError, harmless
from rllib_lite.logs.base import Piece, Wanted, finding, warn
from rllib_lite.logs.blocks import Block, Blocks
from rllib_lite.logs.columns import VECTORS, find_roles
from rllib_lite.logs.ordering import Ordering, Rows, Stretch
from rllib_lite.problems.data_set import DataSet
from rllib_lite.spaces import Spaces, is_nested

_FLAGS = ("terminated", "truncated", "done")
_MOST_CHOICES = 1000
_JUMP = "whose next_obs is not the next row's obs", ". The episode is cut there"
_LATE_REWARD = (
    "with a reward and no action",
    ". That is added to the step before. A row's reward must be for its own action",
)
Values = dict[str, np.ndarray]
"""By role, each [rows, width]."""


class TableLogs:
    """`shared` gets the vectors' columns of a list's first table, which all others follow."""

    def __init__(
        self, data_set: DataSet, settings: OfflineConfig, shared: dict[str, list[str]]
    ) -> None:
        self._shared = shared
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
        self._say_what_is_assumed(roles)
        obs, action = (math.prod(space.shape or ()) for space in wanted.spaces)
        widths = {"obs": obs, "action": action, "reward": 1, "next_obs": obs}
        widths = {role: width for role, width in widths.items() if role in roles}
        rows, lines = self._spill(roles, widths, scratch)
        records = np.memmap(scratch, [(role, float, (size,)) for role, size in widths.items()], "r")

        def place(number: int) -> str:
            return self._blocks.place(rows.file[number], lines[number])

        if roles.get("step") == ["t"] and not self._settings.columns.step:
            falls = (np.diff(rows.step) < 0) & (np.diff(rows.episode) == 0)
            if falls.any() and (rows.step % 1 > 0).any():
                raise InputError(
                    f"the column t of {self._name} may or may not be the time. If it is, set "
                    "offline.columns.step=t, and otherwise rename it"
                )
        odd: dict[tuple[str, str], list[int]] = {_JUMP: [], _LATE_REWARD: []}
        for stretch in Ordering(set(roles), place).stretches(rows):
            for own in _without_jumps(np.asarray(records), stretch, odd[_JUMP]):
                yield _piece(np.asarray(records), own, wanted.spaces, place, odd[_LATE_REWARD])
        for (what, outcome), numbers in odd.items():
            if numbers:
                warn(finding(len(numbers), "row", what, place(min(numbers)), outcome))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._data_set)

    def _roles(self, required: tuple[str, ...]) -> dict[str, list[str]]:
        roles = find_roles(self._name, self._names, self._settings.columns, required)
        for role in roles.keys() & VECTORS:
            if odd := set(roles[role]) ^ set(first := self._shared.setdefault(role, roles[role])):
                raise InputError(
                    f"{self._name} and the table before it differ in {harmless(min(odd))}; give "
                    f"all tables the same columns for the {role}"
                )
            roles[role] = first
        return roles

    @cached_property
    def _names(self) -> list[str]:
        return self._blocks.names()

    def _say_what_is_assumed(self, roles: dict[str, list[str]]) -> None:
        used = {name for own in roles.values() for name in own}
        for role in (
            role for role in ("obs", "action") if not getattr(self._settings.columns, role)
        ):
            stem = roles[role][0].rstrip("0123456789[]_.") + "_"
            if left := [name for name in self._names if name.startswith(stem) and name not in used]:
                warn(
                    f"The {role} of {self._name} is without {harmless(', '.join(left)):.200}. If "
                    f"it should not be, list its columns in offline.columns.{role}"
                )
        if "episode" not in roles:
            warn(
                f"{self._name} has no column episode, so each row is taken to follow the one above "
                "until an episode ends. If it has one, name it in offline.columns.episode"
            )
        if not roles.keys() & _FLAGS:
            warn(
                f"{self._name} has no column terminated, so all episodes count as ended by a time "
                "limit. If it has one, name it in offline.columns.terminated"
            )
        elif roles.keys() & _FLAGS == {"done"}:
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
                count = len(block.lines)
                flags = np.hstack([values.get(role, np.zeros((count, 1))) for role in _FLAGS])
                if "next_obs" in values:  # Nothing follows a termination.
                    is_needless = _endings(flags, roles)[0][:, None] & np.isnan(values["next_obs"])
                    values["next_obs"] = np.where(is_needless, values["obs"], values["next_obs"])
                file.write(np.hstack([values[role] for role in widths]).tobytes())
                cells = block.columns.get(roles.get("episode", [""])[0], [None] * count)
                cells = cells if isinstance(cells, list) else cells.to_pylist()
                codes = np.array([labels.setdefault(_label(cell), len(labels)) for cell in cells])
                has = {role: np.isfinite(values[role]).all(1) for role in widths}
                places = block.lines, np.full(count, block.file, np.int32), codes
                steps, signs = values.get("step", np.zeros((count, 1)))[:, 0], np.sign(flags)
                known = has["obs"], has["action"], np.all([*has.values()], 0)
                kept.append((*places, steps, signs.astype(np.float16), *known))
        lines, files, codes, steps, flags, has_obs, has_action, is_complete = map(
            np.concatenate, zip(*kept, strict=True)
        )
        # A blank flag is false, unless its column spells false out elsewhere.
        is_complete &= ~(np.isnan(flags) & (flags == 0).any(0)).any(1)
        ranks = np.full(len(labels), np.nan)
        ordered = sorted([*labels][1:], key=lambda label: (isinstance(label, str), label))
        ranks[[labels[label] for label in ordered]] = range(len(ordered))
        places = np.arange(len(lines)), files, ranks[codes]
        return Rows(
            *places, steps, *_endings(flags, roles), has_obs, has_action, is_complete
        ), lines


def _endings(flags: np.ndarray, roles: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    """Terminated and truncated. `done` is whichever of them the table does not have."""
    terminated, truncated, done = np.abs(flags.T) > 0
    return (
        (terminated, truncated | done) if "terminated" in roles else (done & ~truncated, truncated)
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
    yield from (Stretch(stretch.episode, own, None, "cut", False) for own in before)
    yield stretch._replace(steps=last, is_whole=stretch.is_whole and not before)


def _piece(
    records: np.ndarray,
    stretch: Stretch,
    both: Spaces,
    place: Callable[[int], str],
    late: list[int],
) -> Piece:
    steps, after, roles = stretch.steps, stretch.after, records.dtype.names or ()
    own, following = records[steps], records[steps[-1] if after is None else after]
    final = own["next_obs"][-1] if "next_obs" in roles else following["obs"]
    rewards = own["reward"][:, 0] if "reward" in roles else np.zeros(len(own))
    total = rewards.sum()
    if after is not None and "reward" in roles and (more := np.nansum(following["reward"])):
        total += more
        if stretch.end != "cut" and np.isnan(following["action"]).any():
            rewards[-1] += more
            late.append(after)
    return Piece(
        stretch.episode,
        [np.vstack([own["obs"], final]).reshape(-1, *both[0].shape or ())],
        [own["action"].reshape(-1, *both[1].shape or ())],
        rewards,
        stretch.end,
        total if stretch.is_whole else None,
        lambda step: place(steps[min(step, len(steps) - 1)]),
    )
