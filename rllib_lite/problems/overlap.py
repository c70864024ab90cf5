"""Finding the held-out problems that also occur in the training set, and so test nothing new."""

import hashlib
import json

from rllib_lite.problems.table import Problem, ProblemTable
from rllib_lite.tables.lines import is_id

_LABELS = {"split", "index", "column_1", "__index_level_0__"}
"""Columns that say where a row stood, and not what it asks."""


def overlap(training: ProblemTable, held_out: ProblemTable) -> list[str]:
    """The ids of the held-out problems that equal a training one in all columns that both have.

    An id counts only where there is nothing else, since files number their rows as they like.
    """
    shared_columns = training[0].row.keys() & held_out[0].row.keys()
    candidates = shared_columns - _LABELS
    without_id = {name for name in candidates if not is_id(name)}
    columns = sorted(without_id or candidates)
    if not columns:
        return []
    training_digests = {_content_digest(problem, columns) for problem in training}
    return [
        problem.id for problem in held_out if _content_digest(problem, columns) in training_digests
    ]


def _content_digest(problem: Problem, columns: list[str]) -> bytes:
    """A short digest of a problem's `columns`, in which differences of white space do not count."""
    values = []
    for name in columns:
        value = problem.row.get(name)
        if isinstance(value, str):
            value = " ".join(value.split())
        values.append(value)
    text = json.dumps(values, sort_keys=True, default=_as_text)
    return hashlib.blake2b(text.encode(), digest_size=12).digest()


def _as_text(value: object) -> str:
    """Text that stands for a value which JSON cannot hold."""
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
