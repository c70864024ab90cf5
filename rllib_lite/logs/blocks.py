"""A table of any format as blocks of numbers, with NaN for what is missing."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from dateutil import parser

from rllib_lite.errors import InputError, harmless
from rllib_lite.logs.columns import plain
from rllib_lite.problems.cells import MISSING
from rllib_lite.problems.data_set import DataSet, format_of
from rllib_lite.problems.delimited import Tables
from rllib_lite.problems.json_files import read_json
from rllib_lite.problems.lines import NumberedRow
from rllib_lite.problems.reading import explaining, record_batches

_ROWS = 4096
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0} | dict.fromkeys(MISSING, np.nan)


class Block(NamedTuple):
    file: int
    lines: np.ndarray
    columns: Mapping[str, Any]
    """By `plain` name: a list, or an Arrow array."""


class Blocks:
    def __init__(self, data_set: DataSet) -> None:
        self._data_set, self._units = data_set, dict[int, str]()
        data_set.warn_of_ignored()
        files = (path for path in data_set.files if format_of(path) == "delimited")
        with explaining(Path(data_set.name)):
            self._tables = Tables(map(data_set.text_file, files))

    def names(self) -> list[str]:
        """In JSON, a key may well be missing from the first rows."""
        names: dict[str, None] = {}
        for file, path in enumerate(self._data_set.files or (None,)):
            has_header = path and format_of(path) != "json"
            for block in itertools.islice(self._of_file(file, path), 1 if has_header else None):
                names |= dict.fromkeys(block.columns)
        if not names:
            raise InputError(f"{self._data_set.name} holds no steps; give one on each row")
        return list(names)

    def __iter__(self) -> Iterator[Block]:
        for file, path in enumerate(self._data_set.files or (None,)):
            yield from self._of_file(file, path)

    def place(self, file: int, line: int) -> str:
        name = self._data_set.files[file] if self._data_set.files else self._data_set.name
        return f"{name}, {self._units.get(file, 'row')} {line}"

    def _of_file(self, file: int, path: Path | None) -> Iterator[Block]:
        if path is None:
            yield from self._gathered(file, self._data_set.generated())
            return
        with explaining(path):
            if format_of(path) in ("json", "delimited"):
                self._units[file], rows = (
                    read_json(self._data_set.text_file(path))
                    if format_of(path) == "json"
                    else ("line", self._tables.read(path))
                )
                yield from self._gathered(file, rows)
                return
            done = 0
            for batch in filter(len, record_batches(path, _ROWS)):
                lines = np.arange(done + 1, (done := done + len(batch)) + 1)
                yield self._block(file, lines, batch.schema.names, batch.columns)

    def _gathered(self, file: int, rows: Iterator[NumberedRow]) -> Iterator[Block]:
        while some := list(itertools.islice(rows, _ROWS)):
            names = list({name: None for _, row in some for name in row})
            columns = [[row.get(name) for _, row in some] for name in names]
            yield self._block(file, np.array([line for line, _ in some]), names, columns)

    def _block(
        self, file: int, lines: np.ndarray, names: Sequence[str], columns: Sequence[Any]
    ) -> Block:
        plains = [*map(plain, names)]
        if len(found := dict(zip(plains, columns, strict=True))) < len(names):
            twice = harmless(max(plains, key=plains.count))
            raise InputError(f"{self.place(file, lines[0])}: two columns are called {twice}")
        return Block(file, lines, found)

    def numbers(self, block: Block, name: str, width: int | None, is_time: bool) -> np.ndarray:
        """[rows, width] of a column. Without `width`, its first value decides that."""
        values = block.columns.get(name, [None] * len(block.lines))
        with contextlib.suppress(ValueError, TypeError, OverflowError, pa.ArrowException):
            found = _at_once(values, is_time).reshape(len(values), -1)
            if found.shape[1] == (width or found.shape[1] or 1):
                return found
        cells = values if isinstance(values, list) else values.to_pylist()
        parsed = [_cell(cell, _time if is_time else float) for cell in cells]
        widths = (len(own) for own in parsed if own is not None and not np.isnan(own).all())
        found = np.full((len(cells), width := width or next(widths, 1)), np.nan)
        odd = []
        for row, own in enumerate(parsed):
            if own is not None and len(own) == width:
                found[row] = own
            elif own is None or not np.isnan(own).all():
                odd.append(row)
        if odd:
            wanted = (
                "a number, or a time whose month is clear, like 2026-01-31 09:30"
                if is_time
                else "a number"
            )
            raise InputError(
                harmless(
                    f"{self.place(block.file, block.lines[odd[0]])}: {name} is "
                    f"{cells[odd[0]]!r:.60}; give {wanted if width == 1 else f'{width} numbers'}. "
                    f"That is wrong in {len(odd):,} of these {len(cells):,} rows"
                )
            )
        return found


def _at_once(values: Any, is_time: bool) -> np.ndarray:
    if isinstance(values, list):
        return np.array(values, float)
    if is_time and pa.types.is_temporal(values.type):
        return values.cast(pa.timestamp("us"), safe=False).cast("int64").to_numpy(False) / 1e6
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError
        values = values.flatten()
    return values.cast("float64", safe=False).to_numpy(zero_copy_only=False)


def _cell(cell: Any, number: Callable[[str], float]) -> np.ndarray | None:
    """None for what is neither a number, nor a list of them, nor such a list as text."""
    try:
        if isinstance(cell, str):
            text = cell.strip().lower()
            is_list = re.match(r"\[|\(.*,[ )]", text)  # Accountants write -1.5 as (1.5).
            words = re.findall(r"[^][()\s,;]+", text) if is_list else [text]
            cell = [_WORDS[word] if word in _WORDS else number(word) for word in words]
        return np.ravel(np.array(cell, float))
    except (ValueError, TypeError, OverflowError):
        return None


def _time(text: str) -> float:
    with contextlib.suppress(ValueError):
        return float(text)
    try:
        when = datetime.fromisoformat(text.upper())
    except ValueError:
        when, other = (parser.parse(text.upper(), dayfirst=first) for first in (False, True))
        if not re.search(r"\d{4}", text) or (when != other and not text[:4].isdecimal()):
            raise
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
