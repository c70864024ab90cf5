"""A run's own copy of a data set: an Arrow file from which any row can be read alone.

docs/formats.md describes the format.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from rllib_lite.errors import InputError

PROBLEMS_VERSION = 1
_METADATA = b"rllib_lite"
_BLOCK_BYTES, _MOST_BLOCK_ROWS = 64 << 10, 256


@dataclass(frozen=True)
class Problem:
    id: str
    row: dict[str, Any]


class TableWriter:
    """Writes record batches of one size, so that a row's number says which one holds it."""

    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        self._writer: Any = None
        self._waiting: Any = None

    def add(self, piece: pa.Table) -> None:
        if not len(piece):
            return
        if self._writer is None:
            self._block = min(max(_BLOCK_BYTES * len(piece) // piece.nbytes, 1), _MOST_BLOCK_ROWS)
            facts = {"format": "problems", "version": PROBLEMS_VERSION, "block": self._block}
            schema = piece.schema.with_metadata({_METADATA: json.dumps(facts)})
            self._writer, self._waiting = pa.ipc.new_file(str(self.path), schema), piece[:0]
        self.count += len(piece)
        rows = pa.concat_tables([self._waiting, piece]).combine_chunks()
        whole = len(rows) - len(rows) % self._block
        if whole:
            self._writer.write_table(rows[:whole], self._block)
        self._waiting = rows[whole:]

    def close(self) -> None:
        if self._writer is not None:
            with self._writer:
                if len(self._waiting):
                    self._writer.write_table(self._waiting)


class ProblemTable:
    """Reads and holds one record batch at a time. A memory map would keep all that it touched."""

    def __init__(self, path: Path) -> None:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        self._reader = reader = pa.ipc.open_file(pa.OSFile(str(path)), options=options)
        facts = json.loads(reader.schema.metadata[_METADATA])
        if facts["version"] > PROBLEMS_VERSION:
            raise InputError(
                f"{path} has problems format version {facts['version']}, and this rllib-lite "
                f"reads up to {PROBLEMS_VERSION}; upgrade rllib-lite"
            )
        self._block: int = facts["block"]
        self._at: int = reader.num_record_batches - 1
        self._batch = reader.get_batch(self._at)
        self._count = self._at * self._block + len(self._batch)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Problem:
        """A new copy each time, which an environment is free to change."""
        at, inside = divmod(number, self._block)
        if at != self._at:
            self._batch, self._at = self._reader.get_batch(at), at
        return _problem(*self._batch.slice(inside, 1).to_pylist())

    def __iter__(self) -> Iterator[Problem]:
        for at in range(self._reader.num_record_batches):
            yield from map(_problem, self._reader.get_batch(at).to_pylist())


def _problem(record: dict[str, Any]) -> Problem:
    row = record["row"]
    return Problem(record["problem_id"], json.loads(row) if isinstance(row, str) else row)
