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
_METADATA_KEY = b"rllib_lite"
# Reading one row reads its whole record batch, so batches are kept small.
_BATCH_BYTES = 64 << 10
_MOST_BATCH_ROWS = 256


@dataclass(frozen=True)
class Problem:
    """One row of a data set, which an episode is played on."""

    id: str
    row: dict[str, Any]


class TableWriter:
    """Writes record batches of one size, so that a row's number says which one holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self._writer: Any = None
        self._unwritten: Any = None
        """The rows that do not fill a record batch yet."""

    def add(self, piece: pa.Table) -> None:
        """Append the problems of a table with the columns `problem_id` and `row`."""
        if not len(piece):
            return
        if self._writer is None:
            self._open(piece)
        self.count += len(piece)
        rows = pa.concat_tables([self._unwritten, piece]).combine_chunks()
        rows_in_full_batches = len(rows) - len(rows) % self._batch_rows
        if rows_in_full_batches:
            self._writer.write_table(rows[:rows_in_full_batches], self._batch_rows)
        self._unwritten = rows[rows_in_full_batches:]

    def close(self) -> None:
        """Write the last, shorter batch and finish the file. With no rows, nothing is written."""
        if self._writer is not None:
            with self._writer:
                if len(self._unwritten):
                    self._writer.write_table(self._unwritten)

    def _open(self, first_piece: pa.Table) -> None:
        """Begin the file, with a batch size that suits the size of the first rows."""
        rows_that_fit = _BATCH_BYTES * len(first_piece) // first_piece.nbytes
        self._batch_rows = min(max(rows_that_fit, 1), _MOST_BATCH_ROWS)
        metadata = {"format": "problems", "version": PROBLEMS_VERSION, "block": self._batch_rows}
        schema = first_piece.schema.with_metadata({_METADATA_KEY: json.dumps(metadata)})
        self._writer = pa.ipc.new_file(str(self.path), schema)
        self._unwritten = first_piece[:0]


class ProblemTable:
    """The problems in a file that `TableWriter` wrote, as a sequence.

    One record batch is read and held at a time. A memory map would keep all that it touched.
    """

    def __init__(self, path: Path) -> None:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        self._reader = pa.ipc.open_file(pa.OSFile(str(path)), options=options)
        metadata = json.loads(self._reader.schema.metadata[_METADATA_KEY])
        if metadata["version"] > PROBLEMS_VERSION:
            raise InputError(
                f"{path} has problems format version {metadata['version']}, and this rllib-lite "
                f"reads up to {PROBLEMS_VERSION}; upgrade rllib-lite"
            )
        self._batch_rows: int = metadata["block"]
        # Only the last batch may be short, so reading that one gives the count.
        self._batch_index: int = self._reader.num_record_batches - 1
        self._batch = self._reader.get_batch(self._batch_index)
        self._count = self._batch_index * self._batch_rows + len(self._batch)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Problem:
        """A new copy of the problem each time, which an environment is free to change."""
        batch_index, offset = divmod(number, self._batch_rows)
        if batch_index != self._batch_index:
            self._batch = self._reader.get_batch(batch_index)
            self._batch_index = batch_index
        return _problem(*self._batch.slice(offset, 1).to_pylist())

    def __iter__(self) -> Iterator[Problem]:
        for batch_index in range(self._reader.num_record_batches):
            for record in self._reader.get_batch(batch_index).to_pylist():
                yield _problem(record)


def _problem(record: dict[str, Any]) -> Problem:
    """The problem in a stored record, whose `row` is JSON text or a struct."""
    row = record["row"]
    if isinstance(row, str):
        row = json.loads(row)
    return Problem(record["problem_id"], row)
