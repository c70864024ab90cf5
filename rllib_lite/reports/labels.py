"""Short labels that tell the settings of a report apart, such as "learning_rate=0.001"."""

import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

Values = Mapping[str, str]
"""The config of one setting, as text by dotted key. A missing key counts as "null"."""
_LONGEST_LABEL = 70
_LONGEST_VALUE = 32
_KEY_IN_LABEL = re.compile(r"(?<!\S)[\w.]+(?==)")


def differing_keys(rows: Sequence[Values]) -> list[str]:
    """The keys whose value is not the same in all `rows`, in order of first appearance."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if _count_distinct(rows, [key]) > 1]


def labels_of(rows: Sequence[Values], names: Sequence[str], *, in_full: bool = False) -> list[str]:
    """A label for each row. `names` has the name of each row's config.

    A label lists all that differs, if that is short. Otherwise it has the config's name, and the
    fewest keys that tell the rows of that name apart, or `in_full` all that differ among them.
    """
    keys = differing_keys(rows)
    full_labels = [_full_label(row, keys) for row in rows]
    if keys and all(len(label) <= _LONGEST_LABEL for label in full_labels):
        return full_labels

    short_keys = _short_keys(keys)
    choose_keys = differing_keys if in_full else _fewest_keys
    labels = list(names)
    has_several_names = len(set(names)) > 1
    for name in set(names):
        indices = [index for index, row_name in enumerate(names) if row_name == name]
        telling_keys = choose_keys([rows[index] for index in indices])
        for index in indices:
            parts = []
            if has_several_names or not telling_keys:
                parts.append(name)
            for key in telling_keys:
                value = _shorten(rows[index].get(key, "null"))
                parts.append(f"{short_keys[key]}={value}")
            labels[index] = " ".join(parts)
    return labels


def without_sections(label: str) -> str:
    """Shorten "algorithm.epochs=4" to "epochs=4". A key stays whole if another ends alike."""
    keys = _KEY_IN_LABEL.findall(label)
    short_keys = _short_keys(keys)
    return _KEY_IN_LABEL.sub(lambda match: short_keys[match[0]], label)


def _full_label(row: Values, keys: Sequence[str]) -> str:
    return " ".join(f"{key}={row.get(key, 'null')}" for key in keys)


def _short_keys(keys: Sequence[str]) -> dict[str, str]:
    """For each dotted key, its last part if no other key ends alike, and else the whole key."""
    endings = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(endings.values())
    return {key: ending if counts[ending] == 1 else key for key, ending in endings.items()}


def _fewest_keys(rows: Sequence[Values]) -> list[str]:
    """Choose keys greedily, until they tell `rows` apart as well as all keys do."""
    keys = differing_keys(rows)
    chosen: list[str] = []
    while _count_distinct(rows, chosen) < _count_distinct(rows, keys):
        most_telling = max(keys, key=lambda key: _count_distinct(rows, [*chosen, key]))
        chosen.append(most_telling)
    return [key for key in keys if key in chosen]


def _count_distinct(rows: Sequence[Values], keys: Sequence[str]) -> int:
    """How many different combinations of values the rows have for `keys`."""
    return len({tuple(row.get(key, "null") for key in keys) for row in rows})


def _shorten(value: str) -> str:
    """Cut a long value to its end, which says most in a path. A digest stands for the rest."""
    if len(value) <= _LONGEST_VALUE:
        return value
    digest = f"{zlib.crc32(value.encode(errors='replace')):08x}"
    return f"{digest[:4]}…{value[-24:]}"
