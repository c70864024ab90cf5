"""Reading a table of logged steps, one step on each row, as trajectory segments.

One pass writes the observations, actions and rewards to a scratch file, and keeps only each row's
episode, step and flags in memory. `ordering.py` finds the segments from those, and their values
are then fetched from the scratch file. So a table may be larger than memory, and in any order.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rllib_lite.base.spaces import Spaces, is_nested
from rllib_lite.config.sections.offline import OfflineConfig, SpaceConfig
from rllib_lite.errors import InputError
from rllib_lite.offline import assumptions
from rllib_lite.offline.base import LogRequirements, Piece, finding, warn
from rllib_lite.offline.blocks import Block, Blocks
from rllib_lite.offline.column_names import VECTORS
from rllib_lite.offline.columns import PolicyColumns, Roles, find_roles
from rllib_lite.offline.flags import FLAGS, boundaries, endings, minari_padding, unknown_flags
from rllib_lite.offline.ordering import Ordering, Rows, Segment
from rllib_lite.offline.split_keys import KeysByFile, key_of_id
from rllib_lite.tables.data_set import DataSet
from rllib_lite.tables.ids import whole_number

_POLICY_ROLES = ("obs", "action")
_NO_ID = re.compile(r"|nan|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""Text that stands for a missing id, including a spreadsheet's errors such as #REF!."""
_MOST_CHOICES = 1000
"""Whole-numbered actions from 0 to below this are guessed to be Discrete."""
Values = dict[str, np.ndarray]
"""The numbers of a block by role, each [rows, width]."""


class _RowSummary(NamedTuple):
    """What stays in memory of some rows while their values go to the scratch file."""

    lines: np.ndarray
    files: np.ndarray
    episode_codes: np.ndarray
    """The episode ids, numbered in the order in which they first occur. 0 is a missing id."""
    steps: np.ndarray
    flags: np.ndarray
    """The sign of each of `FLAGS`, [rows, 4], with NaN for a blank cell."""
    has_obs: np.ndarray
    has_action: np.ndarray
    has_all_values: np.ndarray
    is_zero: np.ndarray
    """Whether the action and the reward are zero."""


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
        self._column_widths: dict[str, int] = {}
        """How many numbers a cell of each column has, as the first block showed."""

    def digest(self) -> str:
        """A digest of the table's files, or of the function's rows."""
        return self._data_set.digest()

    def policy_columns(self) -> dict[str, list[str]]:
        """The names of the "obs" and "action" columns, in the order in which they are read."""
        roles = self._roles(_POLICY_ROLES)
        return {role: roles.columns[role] for role in _POLICY_ROLES}

    def spaces(self) -> Spaces:
        """The spaces that `offline` gives, or else those that the table's values suggest."""
        roles = self.policy_columns()
        settings = self._settings
        low = np.inf
        high = -np.inf
        are_integers = True
        for block in self._blocks:
            values = self._values(block, roles)
            if settings.action_space:
                break  # Only the widths are needed, and one block shows them.
            actions = values["action"][np.isfinite(values["action"]).all(axis=1)]
            low = np.minimum(low, actions.min(axis=0, initial=np.inf))
            high = np.maximum(high, actions.max(axis=0, initial=-np.inf))
            are_integers &= bool((actions == actions.round()).all())
        obs_width = values["obs"].shape[1]
        action_width = values["action"].shape[1]

        observation_space: Space[Any] = spaces.Box(-np.inf, np.inf, (obs_width,))
        if settings.observation_space:
            observation_space = _configured_space(settings.observation_space, obs_width)
        if settings.action_space:
            return observation_space, _configured_space(settings.action_space, action_width)
        if not np.isfinite(low).all():
            raise InputError(f"{self._name} has no row with an action; check offline.columns")
        action_space: Space[Any] = spaces.Box(np.float32(low), np.float32(high))
        if are_integers and action_width == 1 and 0 <= np.min(low) <= np.max(high) < _MOST_CHOICES:
            action_space = spaces.Discrete(int(np.max(high)) + 1)
        warn(
            f"The actions of {self._name} look like {action_space}. "
            "If not, set offline.action_space"
        )
        return observation_space, action_space

    def pieces(self, wanted: LogRequirements, scratch: Path) -> Iterator[Piece]:
        """The table's segments. All its values are first written to the file `scratch`."""
        if wanted.masks or any(is_nested(space) for space in wanted.spaces):
            raise InputError(
                "a table gives neither action masks nor Dict or Tuple spaces; flatten those with a "
                "wrapper, or give a run directory"
            )
        matched = self._roles((*_POLICY_ROLES, "reward") if wanted.rewards else _POLICY_ROLES)
        self._say_what_is_assumed(matched)
        roles = matched.columns
        widths = _role_widths(wanted.spaces, roles)
        rows, lines, id_keys = self._spill(roles, widths, scratch)
        record_type = [(role, float, (width,)) for role, width in widths.items()]
        records = np.asarray(np.memmap(scratch, record_type, "r"))
        self._check_t_is_time(roles, rows)

        def place(number: int) -> str:
            return self._blocks.place(rows.file[number], lines[number])

        keys_by_file = KeysByFile()
        reader = _SegmentReader(records, wanted.spaces, place)
        for segment in Ordering(set(roles), place).segments(rows):
            first_row = segment.steps[0]
            for piece in reader.pieces(segment):
                file = rows.file[first_row]
                if "episode" not in roles:
                    key = keys_by_file.key_of(piece, file)
                elif "step" in roles or not self._data_set.is_folder:
                    key = id_keys[int(rows.episode[first_row])]
                else:  # An id holds only within its file, and every file may have the same few.
                    key = id_keys[int(rows.episode[first_row])] + keys_by_file.hash_of(piece, file)
                yield replace(piece, split_key=key)
        reader.report()

    def _check_t_is_time(self, roles: dict[str, list[str]], rows: Rows) -> None:
        """Refuse to guess that t is the step if it has fractions and falls within an episode."""
        if roles.get("step") != ["t"] or self._settings.columns.step:
            return
        falls = (np.diff(rows.step) < 0) & (np.diff(rows.episode) == 0)
        if falls.any() and (rows.step % 1 > 0).any():
            raise InputError(
                f"the column t of {self._name} may or may not be the time. If it is, set "
                "offline.columns.step=t, and otherwise rename it"
            )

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
        """A block's numbers for each of `roles`, with a role's columns side by side."""
        values = {}
        for role, names in roles.items():
            parts = []
            for name in names:
                width = self._column_widths.get(name) if role in VECTORS else 1
                numbers = self._blocks.numbers(block, name, width, is_time=role == "step")
                self._column_widths[name] = numbers.shape[1]
                parts.append(numbers)
            values[role] = np.hstack(parts)
        return values

    def _spill(
        self, roles: dict[str, list[str]], widths: dict[str, int], scratch: Path
    ) -> tuple[Rows, np.ndarray, list[int]]:
        """Write the values of the roles in `widths` to `scratch`, one record for each row.

        Returns the rest of each row, each row's line, and the split key of each id by its rank.
        """
        numeric_roles = {role: names for role, names in roles.items() if role != "episode"}
        episode_column = roles["episode"][0] if "episode" in roles else ""
        code_of_id: dict[object, int] = {None: 0}
        summaries = []
        with scratch.open("wb") as file:
            for block in self._blocks:
                values = self._values(block, numeric_roles)
                self._check_widths(values, roles, widths)
                zeros = np.zeros((len(block.lines), 1))
                flags = np.hstack([values.get(role, zeros) for role in FLAGS])
                if "next_obs" in values:  # Nothing follows a termination, so it may be blank there.
                    terminated, _ = endings(flags, roles)
                    is_needless = terminated[:, None] & np.isnan(values["next_obs"])
                    values["next_obs"] = np.where(is_needless, values["obs"], values["next_obs"])
                file.write(np.hstack([values[role] for role in widths]).tobytes())
                episode_codes = [
                    code_of_id.setdefault(_episode_id(cell), len(code_of_id))
                    for cell in block.cells(episode_column)
                ]
                summaries.append(_summarize(block, values, widths, flags, episode_codes))
        summary = _RowSummary(*[np.concatenate(parts) for parts in zip(*summaries, strict=True)])
        id_keys = [key_of_id(episode_id) for episode_id in _sorted_ids(code_of_id)]
        return self._rows(summary, roles, code_of_id), summary.lines, id_keys

    def _check_widths(
        self, values: Values, roles: dict[str, list[str]], widths: dict[str, int]
    ) -> None:
        for role, width in widths.items():
            if values[role].shape[1] != width:
                raise InputError(
                    f"the {role} of {self._name} has {values[role].shape[1]} numbers, in "
                    f"{', '.join(roles[role]):.200}, and its space {width}; correct "
                    f"offline.columns.{role}"
                )

    def _rows(
        self, summary: _RowSummary, roles: dict[str, list[str]], code_of_id: dict[object, int]
    ) -> Rows:
        """Settle what needs the whole table: what blank flags mean, and the episodes' order."""
        is_unknown = unknown_flags(summary.flags)
        for index, role in enumerate(FLAGS):
            if is_unknown[:, index].any():
                self._blocks.require(roles[role][0], role)
        has_action = summary.has_action
        is_complete = summary.has_all_values & ~is_unknown.any(axis=1)
        ends = boundaries(summary.flags, summary.files, roles)
        has_minari_names = "episode" in roles and roles.get("terminated") == ["terminations"]
        if has_minari_names:
            is_padding = minari_padding(ends, summary.episode_codes, summary.is_zero)
            has_action &= ~is_padding
            is_complete &= ~is_padding
        return Rows(
            number=np.arange(len(summary.lines)),
            file=summary.files,
            episode=_ranks_by_code(code_of_id)[summary.episode_codes],
            step=summary.steps,
            starts=ends.starts,
            terminated=ends.terminated,
            truncated=ends.truncated,
            has_obs=summary.has_obs,
            has_action=has_action,
            is_complete=is_complete,
        )


def _role_widths(run_spaces: Spaces, roles: dict[str, list[str]]) -> dict[str, int]:
    """How many numbers a row has for each role that goes to the scratch file."""
    observation_space, action_space = run_spaces
    obs_width = math.prod(observation_space.shape or ())
    action_width = math.prod(action_space.shape or ())
    widths = {"obs": obs_width, "action": action_width, "reward": 1, "next_obs": obs_width}
    return {role: width for role, width in widths.items() if role in roles}


def _summarize(
    block: Block,
    values: Values,
    widths: dict[str, int],
    flags: np.ndarray,
    episode_codes: list[int],
) -> _RowSummary:
    count = len(block.lines)
    is_finite: dict[str, Any] = {role: np.isfinite(values[role]).all(axis=1) for role in widths}
    is_zero: Any = ~values["action"].any(axis=1)
    if "reward" in values:
        is_zero &= values["reward"][:, 0] == 0
    return _RowSummary(
        lines=block.lines,
        files=np.full(count, block.file, np.int32),
        episode_codes=np.array(episode_codes),
        steps=values["step"][:, 0] if "step" in values else np.zeros(count),
        flags=np.sign(flags).astype(np.float16),
        has_obs=is_finite["obs"],
        has_action=is_finite["action"],
        has_all_values=np.all(list(is_finite.values()), axis=0),
        is_zero=is_zero,
    )


def _sorted_ids(code_of_id: dict[object, int]) -> list[object]:
    """The episode ids in order, with numbers before text."""
    ids = [episode_id for episode_id in code_of_id if episode_id is not None]
    return sorted(ids, key=lambda episode_id: (isinstance(episode_id, str), episode_id))


def _ranks_by_code(code_of_id: dict[object, int]) -> np.ndarray:
    """For each code, its id's rank. A missing id gets NaN."""
    ids = _sorted_ids(code_of_id)
    ranks = np.full(len(code_of_id), np.nan)
    ranks[[code_of_id[episode_id] for episode_id in ids]] = range(len(ids))
    return ranks


def _episode_id(cell: object) -> object:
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


def _configured_space(space: SpaceConfig, width: int) -> Space[Any]:
    """The space that a setting describes, for a table that has `width` numbers for it."""
    if space.n:
        return spaces.Discrete(space.n)
    try:
        low = np.full(width, space.low, np.float32)
        high = np.full(width, space.high, np.float32)
        return spaces.Box(low, high)
    except ValueError:
        raise InputError(
            f"a space of offline goes from {space.low} to {space.high}, and the table has {width} "
            "numbers for it; give one bound for all or for each, with low below high"
        ) from None


class _SegmentReader:
    """Fetches the values of segments from the scratch file, and notes the rows that are odd.

    Args:
        records: The scratch file as a structured array, with a field for each role.
        run_spaces: The spaces whose shapes the observations and actions get.
        place: Names a row by its number, for messages.
    """

    def __init__(
        self, records: np.ndarray, run_spaces: Spaces, place: Callable[[int], str]
    ) -> None:
        observation_space, action_space = run_spaces
        self._obs_shape = observation_space.shape or ()
        self._action_shape = action_space.shape or ()
        self._records = records
        self._roles = records.dtype.names or ()
        self._place = place
        self._jumps: list[int] = []
        self._late_rewards: list[int] = []

    def pieces(self, segment: Segment) -> Iterator[Piece]:
        """The segment's values, cut wherever a row's `next_obs` shows that steps are missing."""
        steps = segment.steps
        jumps = np.zeros(0, int)
        if "next_obs" in self._roles:
            next_obs = self._records["next_obs"][steps[:-1]]
            following_obs = self._records["obs"][steps[1:]]
            is_continuous = np.isclose(next_obs, following_obs, rtol=1e-4, atol=1e-6).all(axis=1)
            jumps = np.flatnonzero(~is_continuous)
        self._jumps += steps[jumps].tolist()
        *earlier_parts, last_part = np.split(steps, jumps + 1)
        for part in earlier_parts:
            yield self._piece(Segment(segment.episode, part, after=None, end="cut", is_whole=False))
        is_whole = segment.is_whole and not earlier_parts
        yield self._piece(segment._replace(steps=last_part, is_whole=is_whole))

    def report(self) -> None:
        """Warn of the odd rows of all segments so far."""
        self._warn(
            self._jumps, "whose next_obs is not the next row's obs", ". The episode is cut there"
        )
        self._warn(
            self._late_rewards,
            "with a reward and no action",
            ". That is added to the step before. A row's reward must be for its own action",
        )

    def _warn(self, numbers: list[int], fault: str, outcome: str) -> None:
        if numbers:
            warn(finding(len(numbers), "row", fault, self._place(min(numbers)), outcome))

    def _piece(self, segment: Segment) -> Piece:
        steps = segment.steps
        records = self._records[steps]
        # With no row after it, the last step repeats its own observation as the final one.
        following = self._records[steps[-1] if segment.after is None else segment.after]
        final_obs = records["next_obs"][-1] if "next_obs" in self._roles else following["obs"]
        has_rewards = "reward" in self._roles
        rewards = records["reward"][:, 0] if has_rewards else np.zeros(len(records))
        total = rewards.sum()
        if has_rewards and segment.after is not None:
            # The row after the last step is no step itself, but its reward was earned.
            late_reward = np.nansum(following["reward"])
            if late_reward:
                total += late_reward
                if segment.end != "cut" and np.isnan(following["action"]).any():
                    rewards[-1] += late_reward
                    self._late_rewards.append(segment.after)
        place = self._place  # A piece that held on to `self` would keep the scratch file mapped.
        return Piece(
            episode=segment.episode,
            obs=[np.vstack([records["obs"], final_obs]).reshape(-1, *self._obs_shape)],
            actions=[records["action"].reshape(-1, *self._action_shape)],
            rewards=rewards,
            end=segment.end,
            total=total if segment.is_whole else None,
            where=lambda step: place(steps[min(step, len(steps) - 1)]),
        )
