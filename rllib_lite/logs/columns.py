"""Which columns of a table hold which part of a step."""

import fnmatch
import re
from collections.abc import Sequence

from rllib_lite.config.offline import ColumnsConfig
from rllib_lite.errors import InputError, did_you_mean, harmless

USUAL_NAMES = {
    "episode": "episode episode_id episode_index eps_id trajectory trajectory_id",
    "step": "step step_id step_index t timestep time_step time timestamp",
    "obs": "obs observation observations state",
    "action": "action actions",
    "reward": "reward rewards",
    "terminated": "terminated terminations terminal terminals",
    "truncated": "truncated truncations timeout timeouts",
    "done": "done dones",
    "next_obs": "next_obs next_observation next_observations next_state new_obs",
}
VECTORS = ("obs", "action", "next_obs")


def plain(name: str) -> str:
    return "_".join(name.lower().split())


def find_roles(
    table: str, names: Sequence[str], given: ColumnsConfig, required: Sequence[str]
) -> dict[str, list[str]]:
    """The columns of each role that the table has, among its `plain` `names`."""
    roles = {}
    listed = harmless(", ".join(names[:30]) + ", ..." * (len(names) > 30))
    for role, wanted in given:
        found = [] if wanted else _usual(table, role, names)
        for pattern in map(plain, [wanted] if isinstance(wanted, str) else wanted or ()):
            matches = [pattern] if pattern in names else _numbered(fnmatch.filter(names, pattern))
            if not matches or (matches[1:] and role not in VECTORS):
                raise InputError(
                    f"offline.columns.{role} is {pattern}, which is not one column of {table}."
                    f"{did_you_mean(pattern, names)} It has {listed}"
                )
            found += matches
        if found:
            roles[role] = found
        elif role in required:
            raise InputError(
                f"{table} has no column {role}; say in offline.columns.{role} which it is. "
                f"It has {listed}"
            )
    mapped = {name for role, wanted in given if wanted for name in roles[role]}
    return {
        role: own
        for role, own in roles.items()
        if getattr(given, role) or role in required or not mapped.intersection(own)
    }


def _usual(table: str, role: str, names: Sequence[str]) -> list[str]:
    number = r"([_.]?\d+|\[\d+\])?" * (role in VECTORS)
    found = [
        _numbered(own)
        for usual in USUAL_NAMES[role].split()
        if (own := [name for name in names if re.fullmatch(usual + number, name)])
    ]
    if found[1:] and role != "step":
        raise InputError(
            f"both {found[0][0]} and {found[1][0]} of {table} could be the {role}; say which in "
            f"offline.columns.{role}"
        )
    return found[0] if found else []


def _numbered(names: Sequence[str]) -> list[str]:
    """By their numbers if they differ in nothing else, and otherwise as they stand."""
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:
        return list(names)
    return sorted(names, key=lambda name: [*map(int, re.findall(r"\d+", name))])
