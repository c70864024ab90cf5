"""Warnings about what a table leaves unsaid, and about columns that are not read."""

from rllib_lite.offline.base import warn
from rllib_lite.offline.blocks import Blocks
from rllib_lite.offline.column_names import END_FLAGS, is_named_like_end_flag
from rllib_lite.offline.columns import Roles, listed
from rllib_lite.offline.flags import ends_come_from_starts


def warn_of_similar_columns(table: str, blocks: Blocks, roles: Roles, role: str) -> None:
    """Name the unread columns that begin like those of `role`, as obs_temp beside obs_0."""
    used = {name for columns in roles.columns.values() for name in columns}
    stem = roles.columns[role][0].rstrip("0123456789[]_.") + "_"
    similar = [name for name in blocks.names if name.startswith(stem) and name not in used]
    if similar:
        warn(
            f"The {role} of {table} is without {listed(similar)}. If it should not be, list its "
            f"columns in offline.columns.{role}"
        )


def warn_of_unused_flags(table: str, blocks: Blocks, roles: Roles) -> None:
    """Name the columns that look like end flags, by name and values, and end no episode."""
    accounted_for = set(roles.named)
    for role in END_FLAGS:
        accounted_for.update(roles.columns.get(role, []))
    for name in blocks.names:
        if name in accounted_for or not is_named_like_end_flag(name):
            continue
        if blocks.begins_with_flags(name):
            warn(
                f"The column {listed([name])} of {table} looks like an end flag, and is not used "
                "as one. If it is one, name it in offline.columns.terminated, "
                "offline.columns.truncated or offline.columns.done"
            )


def warn_of_assumed_episodes(table: str, roles: dict[str, list[str]]) -> None:
    """Say how episodes are told apart and how they end, where no column states it."""
    end_flags = roles.keys() & END_FLAGS
    if "episode" not in roles and "episode_start" not in roles:
        warn(
            f"{table} has no column episode, so each row is taken to follow the one above "
            "until an episode ends. If it has one, name it in offline.columns.episode"
        )
    if ends_come_from_starts(roles):
        if not end_flags:
            warn(
                f"In {table}, the row before each {roles['episode_start'][0]} counts as "
                "terminated. If a time limit ended some episodes, mark those rows in a column "
                "truncated"
            )
    elif not end_flags:
        warn(
            f"{table} has no column terminated, so all episodes count as ended by a time "
            "limit. If it has one, name it in offline.columns.terminated"
        )
    elif end_flags == {"done"}:
        warn(
            f"Where {table} says done, the episode counts as terminated. If that is a "
            "time limit, name the column in offline.columns.truncated"
        )
