"""A table of logged steps. Its values wait in a file while its rows are put in order."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.spaces import Spaces, is_nested
from rllib_lite.config.sections.offline import OfflineConfig, SpaceConfig
from rllib_lite.errors import InputError
from rllib_lite.offline import assumptions
from rllib_lite.offline.base import Piece, Wanted, finding, warn
from rllib_lite.offline.blocks import Block, Blocks
from rllib_lite.offline.column_names import VECTORS
from rllib_lite.offline.columns import PolicyColumns, Roles, find_roles
from rllib_lite.offline.flags import FLAGS, boundaries, endings, minari_padding, unknown_flags
from rllib_lite.offline.ordering import Ordering, Rows, Stretch
from rllib_lite.tables.data_set import DataSet
from rllib_lite.tables.ids import whole_number

_POLICY_ROLES = ("obs", "action")
_NO_ID = re.compile(r"|nan|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""Text that stands for a missing id, including a spreadsheet's errors such as #REF!."""
_MOST_CHOICES = 1000
_JUMP = "whose next_obs is not the next row's obs", ". The episode is cut there"
_LATE_REWARD = (
    "with a reward and no action",
    ". That is added to the step before. A row's reward must be for its own action",
)
Values = dict[str, np.ndarray]
"""By role, each [rows, width]."""


class TableLogs:
    """Reads one table of `offline.data`: a file, a folder of files, or a function's rows.

    Args:
        data_set: The table.
        settings: The run's `offline` settings.
        columns: The columns that an earlier policy was trained on. It may be empty.
        first_table: The first table of `offline.data`, whose columns a later one must have.
    """

    def __init__(
        self,
        data_set: DataSet,
        settings: OfflineConfig,
        columns: PolicyColumns,
        first_table: "TableLogs | None",
    ) -> None:
        self._data_set = data_set
        self._settings = settings
        self._name = data_set.name
        self._columns = columns
        self._first_table = first_table
        self._widths: dict[str, int] = {}

    def digest(self) -> str:
        return self._data_set.digest()

    def policy_columns(self) -> dict[str, list[str]]:
        """The names of the "obs" and "action" columns, in the order in which they are read."""
        roles = self._roles(_POLICY_ROLES)
        return {role: roles.columns[role] for role in _POLICY_ROLES}

    def spaces(self) -> Spaces:
        roles = self.policy_columns()
        settings = self._settings
        low, high, is_whole = np.inf, -np.inf, True
        for block in self._blocks:
            values = self._values(block, roles)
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
        matched = self._roles((*_POLICY_ROLES, "reward") if wanted.rewards else _POLICY_ROLES)
        self._say_what_is_assumed(matched)
        roles = matched.columns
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

    def _roles(self, required: tuple[str, ...]) -> Roles:
        """The role of each column. Every file of a folder must have the columns that are read."""
        settled = self._first_table.policy_columns() if self._first_table else self._columns
        names = self._blocks.names
        roles = find_roles(self._name, names, self._settings.columns, required, settled)
        if "episode" in roles.columns:
            # The ids tell episodes apart, and unlike a start flag they do so in shuffled rows.
            roles.columns.pop("episode_start", None)
        for role, columns in roles.columns.items():
            for name in columns:
                # JSON may give a flag only where it is true, which in some file is nowhere.
                self._blocks.require(name, role, optional_in_json=role in FLAGS)
        return roles

    def _say_what_is_assumed(self, roles: Roles) -> None:
        for text in roles.warnings:
            warn(text)
        for role in _POLICY_ROLES:
            is_settled = role in self._columns or self._first_table is not None
            if not is_settled and not getattr(self._settings.columns, role):
                assumptions.warn_of_similar_columns(self._name, self._blocks, roles, role)
        assumptions.warn_of_unused_flags(self._name, self._blocks, roles)
        assumptions.warn_of_assumed_episodes(self._name, roles.columns)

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
                flags = np.hstack([values.get(role, np.zeros((count, 1))) for role in FLAGS])
                if "next_obs" in values:  # Nothing follows a termination.
                    is_needless = endings(flags, roles)[0][:, None] & np.isnan(values["next_obs"])
                    values["next_obs"] = np.where(is_needless, values["obs"], values["next_obs"])
                file.write(np.hstack([values[role] for role in widths]).tobytes())
                cells = block.columns.get(roles.get("episode", [""])[0], [None] * count)
                cells = cells if isinstance(cells, list) else cells.to_pylist()
                codes = np.array([labels.setdefault(_label(cell), len(labels)) for cell in cells])
                has = {role: np.isfinite(values[role]).all(1) for role in widths}
                places = block.lines, np.full(count, block.file, np.int32), codes
                steps, signs = values.get("step", np.zeros((count, 1)))[:, 0], np.sign(flags)
                known = has["obs"], has["action"], np.all([*has.values()], 0)
                is_zero = ~values["action"].any(1)
                if "reward" in values:
                    is_zero &= values["reward"][:, 0] == 0
                kept.append((*places, steps, signs.astype(np.float16), *known, is_zero))
        lines, files, codes, steps, flags, has_obs, has_action, is_complete, is_zero = map(
            np.concatenate, zip(*kept, strict=True)
        )
        is_unknown = unknown_flags(flags)
        for index, role in enumerate(FLAGS):
            if is_unknown[:, index].any():
                self._blocks.require(roles[role][0], role)
        is_complete &= ~is_unknown.any(1)
        ends = boundaries(flags, files, roles)
        if "episode" in roles and roles.get("terminated") == ["terminations"]:
            is_padding = minari_padding(ends, codes, is_zero)
            has_action &= ~is_padding
            is_complete &= ~is_padding
        ranks = np.full(len(labels), np.nan)
        ordered = sorted([*labels][1:], key=lambda label: (isinstance(label, str), label))
        ranks[[labels[label] for label in ordered]] = range(len(ordered))
        rows = Rows(
            number=np.arange(len(lines)),
            file=files,
            episode=ranks[codes],
            step=steps,
            starts=ends.starts,
            terminated=ends.terminated,
            truncated=ends.truncated,
            has_obs=has_obs,
            has_action=has_action,
            is_complete=is_complete,
        )
        return rows, lines


def _label(cell: object) -> object:
    """An episode's id, the same however the cell spells a whole number. None if it is missing."""
    if isinstance(cell, int | float):
        return cell if math.isfinite(cell) else None
    if isinstance(cell, str):
        cell = unicodedata.normalize("NFKC", cell).strip()
    integer = whole_number(cell)
    if integer is not None:
        return integer
    if cell is None or _NO_ID.fullmatch(str(cell)):
        return None
    return str(cell)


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
