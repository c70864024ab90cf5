"""CSV and TSV, as spreadsheets and people save them.

The `csv` module reads them, not pyarrow: it knows the line that each record starts on.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rllib_lite.tables.cells import Column, converters, is_number, with_decimal_commas
from rllib_lite.tables.layouts import (
    NumberedCells,
    TableLayout,
    find_layout,
    fits,
    is_comment,
    rows_of,
    span,
)
from rllib_lite.tables.lines import NumberedRow, TextFile

_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average)\s*:?", re.IGNORECASE)
_MOST_NAMED = 10


class Tables:
    """The files of one table. Each is read twice: here for the types, then for the values.

    Args:
        files: The CSV and TSV files.
        same_columns: Whether to refuse files that differ in their columns.
    """

    def __init__(self, files: Iterable[TextFile], same_columns: bool = True) -> None:
        self._files = {
            file.path: (file, layout, _survey(file, layout))
            for file in files
            if (layout := find_layout(file))
        }
        first: tuple[Path, set[str]] | None = None
        self._text: set[str] = set()
        for file, layout, columns in self._files.values():
            names = {columns[at].name for at in _kept(layout, columns)}
            first = first or (file.path, names)
            odd = names ^ first[1]
            if odd and same_columns:
                raise file.fault(
                    layout.line,
                    f"this file and {first[0]} differ in the column {min(odd)}; give all files "
                    "the same columns",
                )
            self._text |= {column.name for column in columns if column.is_text or not layout.line}

    def columns_with_decimal_commas(self, path: Path) -> set[str]:
        """The columns of a file in whose lists a comma may be a decimal mark."""
        if path not in self._files:
            return set()
        _, _, columns = self._files[path]
        return with_decimal_commas(columns)

    def read(self, path: Path) -> Iterator[NumberedRow]:
        if path not in self._files:
            return
        file, layout, columns = self._files[path]
        convert, kept = converters(file, columns, self._text), _kept(layout, columns)
        for line, cells in _body(file, layout):
            yield line, {columns[at].name: convert[at](cells[at]) for at in kept}


class _Strays:
    """Finds the rows that look like a total, a comment, or a note below the table."""

    def __init__(self) -> None:
        self._lines: list[int] = []
        self._below: list[int] = []
        """The latest rows, if they have no cell but the first."""
        self._is_ragged = self._has_full_row = False

    def see(self, line: int, cells: list[str]) -> None:
        filled = [cell for cell in cells if cell]
        if len(cells) == 1:
            return
        if _TOTAL.fullmatch(filled[0]) or (is_comment(cells) and len(filled) < len(cells)):
            self._lines += [line] * (len(self._lines) <= _MOST_NAMED)
        elif len(filled) == 1 and cells[0] and not is_number(cells[0]):
            self._below += [line] * (len(self._below) <= _MOST_NAMED)
        else:
            self._is_ragged |= bool(self._below)
            self._below, self._has_full_row = [], True

    def warn(self, file: TextFile) -> None:
        notes = self._below if self._has_full_row and not self._is_ragged else []
        if lines := sorted(self._lines + notes):
            more = "".join(f", as is line {line}" for line in lines[1:_MOST_NAMED])
            file.warn(
                lines[0],
                f"this looks like a total or a note, and is read as a problem{more}"
                + ", and others" * (len(lines) > _MOST_NAMED)
                + "; remove what is none",
            )


def _kept(layout: TableLayout, columns: list[Column]) -> list[int]:
    return [at for at, column in enumerate(columns) if layout.header[at] or column.filled]


def _survey(file: TextFile, layout: TableLayout) -> list[Column]:
    columns = [Column(name, layout.delimiter) for name in _names(file, layout)]
    strays = _Strays()
    for line, cells in _body(file, layout):
        strays.see(line, cells)
        for column, cell in zip(columns, cells, strict=True):
            column.see(line, cell)
            if "\n" in cell and layout.delimiter == "\t" and cell.count("\t") >= len(cells) - 1 > 0:
                raise file.fault(
                    line,
                    'a quoted cell seems to run on into other rows; write a quote in it as ""',
                )
    strays.warn(file)
    # pandas leaves the first column, its index, without a name.
    for at, column in enumerate(columns[1:], 1):
        if column.filled and not layout.header[at]:
            raise file.fault(layout.line, f"column {at + 1} has no name; name all in this one row")
    return columns


def _names(file: TextFile, layout: TableLayout) -> list[str]:
    numbers = [cell for cell in layout.header if is_number(cell)]
    if len(numbers) == sum(map(bool, layout.header)):
        raise file.fault(layout.line, "the header is missing; add a row of column names above")
    names = [
        "_".join(cell.lower().split()) or f"column_{at}" for at, cell in enumerate(layout.header, 1)
    ]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise file.fault(layout.line, f"two columns are called {name}; rename one")
        seen.add(name)
    if layout.titles or numbers or (len(names) == 1 and " " in layout.header[0]):
        above = ", and what stands above it for a title" * bool(layout.titles)
        file.warn(layout.line, f"this is taken for the header ({', '.join(names):.200}){above}")
    return names


def _body(file: TextFile, layout: TableLayout) -> Iterator[NumberedCells]:
    header = layout.header
    for line, cells in rows_of(file, layout.delimiter):
        if line <= layout.line:
            continue
        if not fits(cells, header):
            advice = (
                f"quote a cell that holds {layout.delimiter!r}"
                if len(cells) > len(header)
                else "complete or remove it"
            )
            raise file.fault(
                line,
                f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header on line "
                f"{layout.line} has {span(header)}; {advice}",
            )
        if cells == header and layout.line:
            raise file.fault(line, "the header occurs again; remove this line")
        yield line, (cells + [""] * len(header))[: len(header)]
