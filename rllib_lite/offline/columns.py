"""Which columns of a table hold which part of a step.

A column has at most one role. A name in `offline.columns` counts first, then a column's usual
name, and a pattern takes only what is left.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rllib_lite.config.sections.offline import ColumnsConfig
from rllib_lite.errors import InputError, did_you_mean, harmless
from rllib_lite.offline.column_names import (
    POLICY_OUTPUTS,
    USUAL_NAMES,
    VECTORS,
    differ_only_in_numbers,
    in_reading_order,
    plain,
    usual_columns,
)
from rllib_lite.offline.next_obs import is_next_value, pair_by_name

_MOST_LISTED = 30
PolicyColumns = Mapping[str, Sequence[str]]
"""The names of the columns that a policy reads, in order, under the keys "obs" and "action"."""


@dataclass(frozen=True)
class Roles:
    """The outcome of matching a table's columns to their roles."""

    columns: dict[str, list[str]]
    """The columns of each role that the table has, in the order in which they are read."""
    named: frozenset[str]
    """The columns that `offline.columns` gives by their full names."""
    warnings: list[str]
    """What to tell the user about columns that were left out."""


def find_roles(
    table: str,
    names: Sequence[str],
    config: ColumnsConfig,
    required: Sequence[str],
    policy_columns: PolicyColumns,
) -> Roles:
    """Give each column of a table its role.

    Args:
        table: The table's name, for messages.
        names: The `plain` names of its columns, in the order of the file.
        config: The user's `offline.columns`.
        required: The roles without which the table is refused.
        policy_columns: Columns that are settled already, and are read whatever a pattern matches.
    """
    return _Matching(table, names, config, policy_columns).roles(required)


def listed(names: Sequence[str]) -> str:
    """Column names for a message."""
    more = ", ..." if len(names) > _MOST_LISTED else ""
    return harmless(", ".join(names[:_MOST_LISTED]) + more)


class _Matching:
    """The steps of `find_roles`, and what they share."""

    def __init__(
        self, table: str, names: Sequence[str], config: ColumnsConfig, policy_columns: PolicyColumns
    ) -> None:
        self._table = table
        self._names = names
        self._settled = {role: list(columns) for role, columns in policy_columns.items() if columns}
        """The columns that an earlier policy or table has fixed for "obs" and "action"."""
        self._warnings: list[str] = []
        self._entries: dict[str, list[str]] = {}
        """The names and patterns that the user gave for each role."""
        for role, setting in config:
            entries = [setting] if isinstance(setting, str) else setting
            if entries:
                self._entries[role] = [plain(entry) for entry in entries]
        self._role_of: dict[str, str] = {}
        """The role of each column that a pattern for another role may not take."""

    def roles(self, required: Sequence[str]) -> Roles:
        """Hand out the columns, from the strongest claim to the weakest."""
        for role in self._settled:
            self._check_settled(role)
        self._claim_named()
        named = frozenset(self._role_of)
        self._claim_settled()
        columns = self._claim_usual()
        columns |= self._configured()
        for role in required:
            if not columns.get(role) and role not in self._settled:
                raise self._absent(role)
        if "next_obs" in columns:
            columns["next_obs"] = self._ordered_like_obs(columns)
        for role, settled in self._settled.items():
            extra = [name for name in columns.get(role, []) if name not in settled]
            if extra:
                self._warnings.append(
                    f"The {role} of {self._table} is read without {listed(extra)}, because the "
                    f"policy's {role} is {listed(settled)}"
                )
            columns[role] = settled
        return Roles(columns, named, self._warnings)

    def _is_pattern(self, entry: str) -> bool:
        # A column may be called obs[0], which would also be a valid pattern.
        is_column = entry in self._names or any(entry in names for names in self._settled.values())
        return not is_column and any(sign in entry for sign in "*?[")

    def _is_listed_by_name(self, role: str) -> bool:
        return role in self._entries and not any(map(self._is_pattern, self._entries[role]))

    def _check_settled(self, role: str) -> None:
        """Refuse a config or a table that does not give the policy's columns for `role`."""
        settled = self._settled[role]
        entries = self._entries.get(role, [])
        named = {entry for entry in entries if not self._is_pattern(entry)}
        omits_a_column = self._is_listed_by_name(role) and not named.issuperset(settled)
        if omits_a_column or not named.issubset(settled):
            raise InputError(
                f"offline.columns.{role} is {listed(entries)}, but the policy was trained on "
                f"{listed(settled)}; list those, or train a new policy without --from"
            )
        missing = [name for name in settled if name not in self._names]
        if missing:
            raise InputError(
                f"{self._table} has no column {listed(missing)}, and the policy's {role} is "
                f"{listed(settled)}; add what is missing, or rename it. "
                f"It has {listed(self._names)}"
            )

    def _claim_named(self) -> None:
        """Reserve the columns that `offline.columns` singles out."""
        for role, entries in self._entries.items():
            for entry in entries:
                if role in VECTORS and self._is_pattern(entry):
                    continue
                name = self._only_match(role, entry)
                if self._role_of.get(name) == role:
                    raise InputError(f"offline.columns.{role} names {name} twice; remove one")
                if name in self._role_of:
                    raise InputError(
                        f"offline.columns names {name} both as {self._role_of[name]} and as "
                        f"{role}, but a column has one role; remove it from one of them, or "
                        "copy the column under another name"
                    )
                self._role_of[name] = role

    def _only_match(self, role: str, entry: str) -> str:
        matches = [entry] if entry in self._names else fnmatch.filter(self._names, entry)
        if len(matches) != 1:
            raise self._no_match(role, entry)
        return matches[0]

    def _claim_settled(self) -> None:
        """Reserve the policy's columns, which `offline.columns` must not give another role."""
        for role, settled in self._settled.items():
            for name in settled:
                other_role = self._role_of.setdefault(name, role)
                if other_role != role:
                    raise InputError(
                        f"{name} is the {other_role} of {self._table}, but the policy has it in "
                        f"its {role}; correct offline.columns.{other_role}, or train a new "
                        "policy without --from"
                    )

    def _claim_usual(self) -> dict[str, list[str]]:
        """Find by their usual names the roles that `offline.columns` does not give."""
        columns = {}
        for role in USUAL_NAMES:
            if role in self._entries:
                continue
            free = [name for name in self._names if self._role_of.get(name, role) == role]
            groups = usual_columns(role, free)
            if role in self._settled:
                groups = [group for group in groups if set(group) & set(self._settled[role])]
            elif len(groups) > 1 and role not in ("step", "episode_start"):
                raise InputError(
                    f"both {groups[0][0]} and {groups[1][0]} of {self._table} could be the "
                    f"{role}; say which in offline.columns.{role}"
                )
            if groups:
                columns[role] = groups[0]
                self._role_of |= dict.fromkeys(groups[0], role)
        return columns

    def _configured(self) -> dict[str, list[str]]:
        """The columns of the roles that `offline.columns` gives, with patterns expanded."""
        matched = {role: self._expanded(role) for role in VECTORS if role in self._entries}
        columns = {role: self._without_contested(role, matched) for role in matched}
        for role in matched:
            plausible = self._without_suspects(role, columns[role])
            columns[role] = self._in_order_of_entries(role, plausible)
            if not columns[role] and role not in self._settled:
                raise InputError(
                    f"offline.columns.{role} is {listed(self._entries[role])}, which matches only "
                    f"columns of {self._table} that have another role, or the usual name of one; "
                    f"list its columns by name. It has {listed(self._names)}"
                )
        shared = [name for name in columns.get("action", []) if name in columns.get("next_obs", [])]
        if shared:
            raise InputError(
                f"offline.columns.action and offline.columns.next_obs both match {listed(shared)}; "
                "list the columns of one of them by name"
            )
        for role, entries in self._entries.items():
            if role not in VECTORS:
                columns[role] = [self._only_match(role, entries[0])]
        return columns

    def _expanded(self, role: str) -> list[str]:
        """The columns that a role's names and patterns match, less those claimed by other roles."""
        columns = []
        for entry in self._entries[role]:
            matches = fnmatch.filter(self._names, entry) if self._is_pattern(entry) else [entry]
            if not matches and role not in self._settled:
                raise self._no_match(role, entry)
            columns += [name for name in matches if self._role_of.get(name, role) == role]
        return list(dict.fromkeys(columns))

    def _without_contested(self, role: str, matched: Mapping[str, list[str]]) -> list[str]:
        """Where patterns overlap, the narrower one wins, and otherwise the observation yields."""
        candidates = set(matched[role])
        lost: set[str] = set()
        for other_role, other_columns in matched.items():
            rivals = set(other_columns)
            if other_role == role or candidates < rivals:
                continue
            if rivals < candidates or role == "obs":
                lost |= rivals
        return [name for name in matched[role] if name not in lost]

    def _without_suspects(self, role: str, columns: list[str]) -> list[str]:
        """Drop what a pattern matched although its name suggests that it is something else."""
        suspects = set(POLICY_OUTPUTS)
        for other_role in USUAL_NAMES.keys() - {role}:
            for group in usual_columns(other_role, columns):
                suspects.update(group)
        if role != "next_obs":
            suspects.update(name for name in columns if is_next_value(name, columns))
        left_out = [name for name in columns if name in suspects and name not in self._role_of]
        if left_out and role not in self._settled:
            self._warnings.append(
                f"The pattern in offline.columns.{role} leaves out {listed(left_out)} of "
                f"{self._table}, since such a name suggests another role. To include a column, "
                f"list it there by name"
            )
        return [name for name in columns if name not in left_out]

    def _in_order_of_entries(self, role: str, columns: list[str]) -> list[str]:
        """`columns` in the order of the user's list, with each pattern's sorted by number."""
        ordered = []
        for entry in self._entries[role]:
            if self._is_pattern(entry):
                matches = fnmatch.filter(columns, entry)
                unnamed = [name for name in matches if name not in self._entries[role]]
                ordered += in_reading_order(unnamed)
            else:
                ordered.append(entry)
        return list(dict.fromkeys(ordered))

    def _ordered_like_obs(self, columns: Mapping[str, list[str]]) -> list[str]:
        """The next observation's columns, in the order in which the observation's are read."""
        next_obs = columns["next_obs"]
        table_obs = columns.get("obs", [])
        obs = self._settled.get("obs", table_obs)
        pairs = pair_by_name(list(dict.fromkeys([*obs, *table_obs])), next_obs)
        if all(name in pairs for name in obs):
            return [pairs[name] for name in obs]

        # The names do not tell, so positions must, but only an order that was meant counts.
        has_order = self._is_listed_by_name("next_obs") or differ_only_in_numbers(next_obs)
        is_obs_order_kept = obs == table_obs or not table_obs
        if has_order and is_obs_order_kept and not pairs:
            return next_obs
        is_obs_order_known = is_obs_order_kept or self._is_listed_by_name("obs")
        if has_order and is_obs_order_known and len(table_obs) == len(next_obs):
            by_position = dict(zip(table_obs, next_obs, strict=True))
            if pairs.items() <= by_position.items():
                return [by_position[name] for name in obs]
        unpaired = [name for name in obs if name not in pairs]
        raise InputError(
            f"no next_obs column of {self._table} is named after {listed(unpaired)}; it has "
            f"{listed(next_obs)}. Add what is missing, or list offline.columns.obs and "
            "offline.columns.next_obs by name, in the same order"
        )

    def _no_match(self, role: str, entry: str) -> InputError:
        return InputError(
            f"offline.columns.{role} is {entry}, which is not one column of {self._table}."
            f"{did_you_mean(entry, self._names)} It has {listed(self._names)}"
        )

    def _absent(self, role: str) -> InputError:
        """The error for a required role that no column has."""
        taken = usual_columns(role, self._names)
        if taken:
            name = taken[0][0]
            return InputError(
                f"{name} would be the {role} of {self._table}, but it is in the "
                f"{self._role_of[name]}, and a column has one role; remove it from "
                f"offline.columns.{self._role_of[name]}, or name another in offline.columns.{role}"
            )
        return InputError(
            f"{self._table} has no column {role}; say in offline.columns.{role} which it is. "
            f"It has {listed(self._names)}"
        )
