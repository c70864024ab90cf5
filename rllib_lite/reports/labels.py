"""Short labels that tell settings apart."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

Values = Mapping[str, str]
_LONGEST_LABEL, _LONGEST_VALUE = 70, 32


def differing_keys(rows: Sequence[Values]) -> list[str]:
    keys = {key: None for row in rows for key in row}
    return [key for key in keys if _kinds(rows, [key]) > 1]


def labels_of(rows: Sequence[Values], names: Sequence[str]) -> list[str]:
    """All that differs, if that is short. Else the config's name, and the fewest keys that do."""
    keys = differing_keys(rows)
    whole = [" ".join(f"{key}={row.get(key, 'null')}" for key in keys) for row in rows]
    if keys and max(map(len, whole)) <= _LONGEST_LABEL:
        return whole
    labels = list(names)
    for name in set(names):
        alike = [at for at, own in enumerate(names) if own == name]
        telling = _fewest_keys([rows[at] for at in alike])
        endings = Counter(key.rpartition(".")[2] for key in keys)
        short = {
            key: end if endings[end := key.rpartition(".")[2]] == 1 else key for key in telling
        }
        for at in alike:
            parts = [f"{short[key]}={_cut(rows[at].get(key, 'null'))}" for key in telling]
            labels[at] = " ".join([name] * (len(alike) < len(rows) or not parts) + parts)
    return labels


def _fewest_keys(rows: Sequence[Values]) -> list[str]:
    keys, chosen = differing_keys(rows), list[str]()
    while _kinds(rows, chosen) < _kinds(rows, keys):
        chosen.append(max(keys, key=lambda key: _kinds(rows, [*chosen, key])))
    return [key for key in keys if key in chosen]


def _kinds(rows: Sequence[Values], keys: Sequence[str]) -> int:
    return len({tuple(row.get(key, "null") for key in keys) for row in rows})


def _cut(value: str) -> str:
    """Its end, as of a path, behind a digest that stands for the rest."""
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{zlib.crc32(value.encode(errors='replace')):08x}"[:4] + f"…{value[-24:]}"
