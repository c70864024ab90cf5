"""Pairing each observation column with the column that holds its next value."""

import re
from collections.abc import Sequence

_MARKERS = ("next", "new", "prime", "tp1")


def is_next_value(name: str, columns: Sequence[str]) -> bool:
    """Whether `name` is one of `columns` with "next" added, as s_next_temp is to s_temp."""
    if "next" not in name:
        return False
    bases = _without_marker(name, "next")
    return any(_without_separators(column) in bases for column in columns)


def pair_by_name(obs: Sequence[str], next_obs: Sequence[str]) -> dict[str, str]:
    """The `next_obs` column of each `obs` column, for those whose names show it."""
    pairs = _pair_by_marker(obs, next_obs)
    if len(pairs) == len(obs):
        return pairs
    by_distinct_part = dict(zip(_distinct_parts(next_obs), next_obs, strict=True))
    obs_parts = _distinct_parts(obs)
    if all(part in by_distinct_part for part in obs_parts):
        return {name: by_distinct_part[part] for name, part in zip(obs, obs_parts, strict=True)}
    return pairs


def _pair_by_marker(obs: Sequence[str], next_obs: Sequence[str]) -> dict[str, str]:
    """Pairs such as temp and next_temp, whose names differ only in a word like "next"."""
    candidates: dict[str, set[str]] = {}
    for name in next_obs:
        for marker in _MARKERS:
            for base in _without_marker(name, marker):
                candidates.setdefault(base, set()).add(name)
    pairs = {}
    for name in obs:
        partners = candidates.get(_without_separators(name), set())
        if len(partners) == 1:
            pairs[name] = partners.pop()
    return pairs


def _without_marker(name: str, marker: str) -> set[str]:
    """Every name that is left when one occurrence of `marker` is removed from `name`."""
    return {
        _without_separators(name[: match.start()] + name[match.end() :])
        for match in re.finditer(marker, name)
    }


def _without_separators(name: str) -> str:
    # Numbers stay apart, so that x_1_11 and x_11_1 remain different names.
    words = re.findall(r"\d+|[^\W\d_]+", name)
    return "".join(f"<{word}>" if word.isdecimal() else word for word in words)


def _distinct_parts(names: Sequence[str]) -> list[str]:
    """Each name without the beginning and the ending that all of `names` share."""
    prefix = _common_prefix(names)
    remainders = [name.removeprefix(prefix) for name in names]
    suffix = _common_prefix([remainder[::-1] for remainder in remainders])[::-1]
    return [remainder.removesuffix(suffix) for remainder in remainders]


def _common_prefix(names: Sequence[str]) -> str:
    prefix = names[0]
    while not all(name.startswith(prefix) for name in names):
        prefix = prefix[:-1]
    return prefix
