"""Held-out problems that also occur in training."""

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
    shared = training[0].row.keys() & held_out[0].row.keys()
    columns = sorted({name for name in shared if not is_id(name)} - _LABELS or shared - _LABELS)
    if not columns:
        return []

    def content(problem: Problem) -> bytes:
        values = [problem.row.get(name) for name in columns]
        plain = [" ".join(value.split()) if isinstance(value, str) else value for value in values]
        text = json.dumps(plain, sort_keys=True, default=_digest)
        return hashlib.blake2b(text.encode(), digest_size=12).digest()

    known = set(map(content, training))
    return [problem.id for problem in held_out if content(problem) in known]


def _digest(value: object) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)
