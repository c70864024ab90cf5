"""Reading a table of logged steps, in any format, as blocks of rows whose columns give numbers.

This hides the differences between CSV, JSON, Parquet, Arrow and a function's rows from
`offline/tables.py`. A missing value becomes NaN, and any other cell that is no number is refused.
"""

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

_BLOCK_ROWS = 4096


class Block(NamedTuple):
    """Consecutive rows of one file."""

    file: int
    """The file's index in the data set."""
    lines: np.ndarray
    """Each row's line or number in the file."""
    columns: Mapping[str, Any]
    """By `plain` name: a list, or an Arrow array."""

    def cells(self, name: str) -> list[Any]:
        """A column's cells as Python values. All are None if the block lacks the column."""
        values = self.columns.get(name, [None] * len(self.lines))
        return values if isinstance(values, list) else values.to_pylist()


class Blocks:
    """The blocks of a data set. Each iteration reads the files again."""

    def __init__(self, data_set: DataSet) -> None:
        self._data_set = data_set
        self._units: dict[int, str] = {}
        """For each text file, what its rows' numbers count: "line" or "entry"."""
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
        """The columns of each file that has rows, as the keys of a dict to keep their order."""
        names: dict[int, dict[str, None]] = {}
        for file, path in enumerate(self._paths):
            # In JSON, a key may well be missing from the first rows.
            has_header = path is not None and format_of(path) != "json"
            blocks_to_read = 1 if has_header else None
            for block in itertools.islice(self._of_file(file, path), blocks_to_read):
                names.setdefault(file, {}).update(dict.fromkeys(block.columns))
        return names

    @property
    def _paths(self) -> Sequence[Path | None]:
        """The files. A function's rows count as one file, whose path is None."""
        return self._data_set.files or (None,)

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
        for file, path in enumerate(self._paths):
            yield from self._of_file(file, path)

    def place(self, file: int, line: int) -> str:
        """A row's place for a message, such as "log.csv, line 7". `file` is the file's index."""
        name = self._data_set.files[file] if self._data_set.files else self._data_set.name
        return f"{name}, {self._units.get(file, 'row')} {line}"

    def _of_file(self, file: int, path: Path | None) -> Iterator[Block]:
        if path is None:
            yield from self._from_rows(file, self._data_set.generated())
            return
        with explaining(path):
            if format_of(path) == "json":
                self._units[file], rows = read_json(self._data_set.text_file(path))
                yield from self._from_rows(file, rows)
            elif format_of(path) == "delimited":
                self._units[file] = "line"
                yield from self._from_rows(file, self._tables.read(path))
            else:
                yield from self._from_columnar_file(file, path)

    def _from_columnar_file(self, file: int, path: Path) -> Iterator[Block]:
        first_row = 1
        for batch in record_batches(path, _BLOCK_ROWS):
            if not len(batch):
                continue
            lines = np.arange(first_row, first_row + len(batch))
            first_row += len(batch)
            yield self._block(file, lines, batch.schema.names, batch.columns)

    def _from_rows(self, file: int, rows: Iterator[NumberedRow]) -> Iterator[Block]:
        while True:
            block_rows = list(itertools.islice(rows, _BLOCK_ROWS))
            if not block_rows:
                return
            names = list({name: None for _, row in block_rows for name in row})
            columns = [[row.get(name) for _, row in block_rows] for name in names]
            lines = np.array([line for line, _ in block_rows])
            yield self._block(file, lines, names, columns)

    def _block(
        self, file: int, lines: np.ndarray, names: Sequence[str], columns: Sequence[Any]
    ) -> Block:
        plain_names = [plain(name) for name in names]
        columns_by_name = dict(zip(plain_names, columns, strict=True))
        if len(columns_by_name) < len(names):
            repeated = harmless(max(plain_names, key=plain_names.count))
            raise InputError(f"{self.place(file, lines[0])}: two columns are called {repeated}")
        return Block(file, lines, columns_by_name)

    def numbers(self, block: Block, name: str, width: int | None, is_time: bool) -> np.ndarray:
        """The numbers in a column, as floats of shape [rows, width].

        Args:
            block: The rows to read.
            name: The column's `plain` name. If the block lacks it, all values are NaN.
            width: How many numbers each cell must have. If None, the first value decides.
            is_time: Whether cells may be dates and times, which are read as seconds.
        """
        values = block.columns.get(name, [None] * len(block.lines))
        with contextlib.suppress(ValueError, TypeError, OverflowError, pa.ArrowException):
            numbers = _column_as_floats(values, is_time).reshape(len(values), -1)
            has_right_width = numbers.shape[1] == width if width else numbers.shape[1] > 0
            if has_right_width:
                return numbers
        return self._numbers_cell_by_cell(block, name, width, is_time)

    def _numbers_cell_by_cell(
        self, block: Block, name: str, width: int | None, is_time: bool
    ) -> np.ndarray:
        """The slow path of `numbers`, for text, for lists that are missing, and for mistakes."""
        cells = block.cells(name)
        read_text = self._text_reader(block.file, name, is_time)
        parsed = []
        for line, cell in zip(block.lines, cells, strict=True):
            try:
                parsed.append(_cell_as_floats(cell, read_text))
            except UnclearCellError as error:
                place = self.place(block.file, line)
                raise InputError(harmless(f"{place}: {name} is {cell!r:.60}; {error}")) from None
        widths = (len(row) for row in parsed if row is not None and not np.isnan(row).all())
        width = width or next(widths, 1)
        numbers = np.full((len(cells), width), np.nan)
        wrong_rows = []
        for index, row in enumerate(parsed):
            if row is not None and len(row) == width:
                numbers[index] = row
            elif row is None or not np.isnan(row).all():
                wrong_rows.append(index)
        if wrong_rows:
            expected = "a number" if width == 1 else f"{width} numbers"
            if is_time:
                expected += ", or a time whose month is clear, like 2026-01-31 09:30+01:00"
            first = wrong_rows[0]
            raise InputError(
                harmless(
                    f"{self.place(block.file, block.lines[first])}: {name} is "
                    f"{cells[first]!r:.60}; give {expected}. "
                    f"That is wrong in {len(wrong_rows):,} of these {len(cells):,} rows"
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
            for cell in block.cells(name):
                if isinstance(cell, str):
                    yield cell


def _column_as_floats(values: Any, is_time: bool) -> np.ndarray:
    """The fast path: convert a list or an Arrow array at once. Raises where that cannot be done."""
    if isinstance(values, list):
        return np.array(values, float)
    if is_time and pa.types.is_temporal(values.type):
        microseconds = values.cast(pa.timestamp("us"), safe=False).cast("int64")
        return microseconds.to_numpy(zero_copy_only=False) / 1e6
    while hasattr(values, "value_lengths"):  # Lists, perhaps nested, must have one length.
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError
        values = values.flatten()
    return values.cast("float64", safe=False).to_numpy(zero_copy_only=False)


def _cell_as_floats(cell: Any, read_text: Callable[[str], list[float]]) -> np.ndarray | None:
    """A cell's numbers, or None if it is neither a number, nor a list of them, nor such text."""
    try:
        if isinstance(cell, str):
            cell = read_text(cell)
        return np.ravel(np.array(cell, float))
    except UnclearCellError:
        raise
    except (ValueError, TypeError, OverflowError):
        return None
