"""A table of any format as blocks of numbers, with NaN for what is missing."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rllib_lite.errors import InputError, harmless
from rllib_lite.offline.column_names import plain
from rllib_lite.offline.printed_numbers import UnclearCellError, read_numbers
from rllib_lite.offline.times import TimeColumn
from rllib_lite.tables.data_set import DataSet, format_of
from rllib_lite.tables.delimited import Tables
from rllib_lite.tables.json_files import read_json
from rllib_lite.tables.lines import NumberedRow
from rllib_lite.tables.reading import explaining, record_batches

_ROWS = 4096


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
            self._tables = Tables(map(data_set.text_file, files), same_columns=False)
        self._time_columns: dict[str, TimeColumn] = {}

    @cached_property
    def names(self) -> list[str]:
        """The columns that any of the files has, in the order in which they first occur."""
        names = [name for in_file in self._names_by_file.values() for name in in_file]
        if not names:
            raise InputError(f"{self._data_set.name} holds no steps; give one on each row")
        return list(dict.fromkeys(names))

    @cached_property
    def _names_by_file(self) -> dict[int, dict[str, None]]:
        """The columns of each file that has rows."""
        names: dict[int, dict[str, None]] = {}
        for file, path in enumerate(self._data_set.files or (None,)):
            # In JSON, a key may well be missing from the first rows.
            has_header = path and format_of(path) != "json"
            for block in itertools.islice(self._of_file(file, path), 1 if has_header else None):
                names.setdefault(file, {}).update(dict.fromkeys(block.columns))
        return names

    def require(self, name: str, role: str, optional_in_json: bool = False) -> None:
        """Refuse a folder in which some file lacks the column `name`, which holds the `role`."""
        for file, names in self._names_by_file.items():
            if name in names:
                continue
            path = self._data_set.files[file]
            if optional_in_json and format_of(path) == "json":
                continue
            raise InputError(
                harmless(
                    f"{path} has no column {name}, which other files of the folder have for the "
                    f"{role}; add or rename the column, or move the file out of the folder"
                )
            )

    def begins_with_flags(self, name: str) -> bool:
        """Whether the first rows of a column hold only true, false, 0, 1 or blanks."""
        block = next(block for block in self if name in block.columns)
        try:
            values = self.numbers(block, name, width=1, is_time=False)
        except InputError:
            return False
        return bool((np.isin(values, (0, 1)) | np.isnan(values)).all())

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
        read_text = self._text_reader(block.file, name, is_time)
        parsed = []
        for line, cell in zip(block.lines, cells, strict=True):
            try:
                parsed.append(_cell(cell, read_text))
            except UnclearCellError as error:
                place = self.place(block.file, line)
                raise InputError(harmless(f"{place}: {name} is {cell!r:.60}; {error}")) from None
        widths = (len(row) for row in parsed if row is not None and not np.isnan(row).all())
        width = width or next(widths, 1)
        numbers = np.full((len(cells), width), np.nan)
        odd = []
        for index, row in enumerate(parsed):
            if row is not None and len(row) == width:
                numbers[index] = row
            elif row is None or not np.isnan(row).all():
                odd.append(index)
        if odd:
            wanted = "a number" if width == 1 else f"{width} numbers"
            if is_time:
                wanted += ", or a time whose month is clear, like 2026-01-31 09:30+01:00"
            raise InputError(
                harmless(
                    f"{self.place(block.file, block.lines[odd[0]])}: {name} is "
                    f"{cells[odd[0]]!r:.60}; give {wanted}. "
                    f"That is wrong in {len(odd):,} of these {len(cells):,} rows"
                )
            )
        return numbers

    def _text_reader(self, file: int, name: str, is_time: bool) -> Callable[[str], list[float]]:
        """The function that reads a column's text cells in one file."""
        if is_time:
            if name not in self._time_columns:
                self._time_columns[name] = TimeColumn(partial(self._text_cells, name))
            return self._time_columns[name].seconds
        files = self._data_set.files
        columns = self._tables.columns_with_decimal_commas(files[file]) if files else set()
        return partial(read_numbers, decimal_commas=name in columns)

    def _text_cells(self, name: str) -> Iterator[str]:
        """The text in a column, over all files."""
        for block in self:
            values = block.columns.get(name, [])
            cells = values if isinstance(values, list) else values.to_pylist()
            yield from (cell for cell in cells if isinstance(cell, str))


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


def _cell(cell: Any, read_text: Callable[[str], list[float]]) -> np.ndarray | None:
    """A cell's numbers, or None if it is neither a number, nor a list of them, nor such text."""
    try:
        if isinstance(cell, str):
            cell = read_text(cell)
        return np.ravel(np.array(cell, float))
    except UnclearCellError:
        raise
    except (ValueError, TypeError, OverflowError):
        return None
