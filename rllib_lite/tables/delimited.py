"""CSV and TSV, as spreadsheets and people save them.

The `csv` module reads them, not pyarrow: it knows the line that each record starts on.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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
"""The most lines that one warning lists."""


class _SurveyedFile(NamedTuple):
    """What the first pass has learned about a file."""

    file: TextFile
    layout: TableLayout
    columns: list[Column]

    def indices_to_read(self) -> list[int]:
        """The indices of the columns that have a name or any value."""
        return [
            index
            for index, column in enumerate(self.columns)
            if self.layout.header[index] or column.filled
        ]

    def names_to_read(self) -> set[str]:
        """The names of the columns that have a name or any value."""
        return {self.columns[index].name for index in self.indices_to_read()}


class Tables:
    """The files of one table. Each is read twice: here for the types, then for the values.

    Args:
        files: The CSV and TSV files.
        same_columns: Whether to refuse files that differ in their columns.
    """

    def __init__(self, files: Iterable[TextFile], same_columns: bool = True) -> None:
        self._files: dict[Path, _SurveyedFile] = {}
        for file in files:
            layout = find_layout(file)
            if layout:
                self._files[file.path] = _SurveyedFile(file, layout, _survey(file, layout))
        if same_columns and self._files:
            _check_same_columns(list(self._files.values()))
        # A column that is text in one file is text in all. So is a list of prompts with no header.
        self._text_columns: set[str] = set()
        for _, layout, columns in self._files.values():
            for column in columns:
                if column.is_text or not layout.line:
                    self._text_columns.add(column.name)

    def columns_with_decimal_commas(self, path: Path) -> set[str]:
        """The columns of a file in whose lists a comma may be a decimal mark."""
        if path not in self._files:
            return set()
        return with_decimal_commas(self._files[path].columns)

    def read(self, path: Path) -> Iterator[NumberedRow]:
        """The rows of one of the files, with typed values. A blank file has none."""
        if path not in self._files:
            return
        file, layout, columns = self._files[path]
        indices = self._files[path].indices_to_read()
        convert = converters(file, columns, self._text_columns)
        for line, cells in _body(file, layout):
            yield line, {columns[index].name: convert[index](cells[index]) for index in indices}


def _check_same_columns(files: list[_SurveyedFile]) -> None:
    first = files[0]
    for other in files[1:]:
        differing = other.names_to_read() ^ first.names_to_read()
        if differing:
            raise other.file.fault(
                other.layout.line,
                f"this file and {first.file.path} differ in the column {min(differing)}; "
                "give all files the same columns",
            )


class _StrayRows:
    """Finds the rows that look like a total, a comment, or a note below the table."""

    def __init__(self) -> None:
        self._totals_and_comments: list[int] = []
        self._trailing_notes: list[int] = []
        """The lines of the latest rows, if they have no cell but the first."""
        self._has_full_row = False
        self._is_ragged = False
        """Whether such rows also occur inside the table, so that they are no sign of a note."""

    def see(self, line: int, cells: list[str]) -> None:
        """Look at the next row. One line more than is listed is kept, to know of "others"."""
        if len(cells) == 1:
            return
        filled = [cell for cell in cells if cell]
        if _TOTAL.fullmatch(filled[0]) or (is_comment(cells) and len(filled) < len(cells)):
            if len(self._totals_and_comments) <= _MOST_NAMED:
                self._totals_and_comments.append(line)
        elif len(filled) == 1 and cells[0] and not is_number(cells[0]):
            if len(self._trailing_notes) <= _MOST_NAMED:
                self._trailing_notes.append(line)
        else:
            if self._trailing_notes:
                self._is_ragged = True
            self._trailing_notes = []
            self._has_full_row = True

    def warn(self, file: TextFile) -> None:
        """Give one warning for all the stray rows, if there are any."""
        notes = self._trailing_notes if self._has_full_row and not self._is_ragged else []
        lines = sorted(self._totals_and_comments + notes)
        if not lines:
            return
        more = "".join(f", as is line {line}" for line in lines[1:_MOST_NAMED])
        if len(lines) > _MOST_NAMED:
            more += ", and others"
        file.warn(
            lines[0],
            f"this looks like a total or a note, and is read as a problem{more}; "
            "remove what is none",
        )


def _survey(file: TextFile, layout: TableLayout) -> list[Column]:
    """The first pass over a file: check its rows, and gather the evidence for its types."""
    columns = [Column(name, layout.delimiter) for name in _column_names(file, layout)]
    strays = _StrayRows()
    for line, cells in _body(file, layout):
        strays.see(line, cells)
        for column, cell in zip(columns, cells, strict=True):
            column.see(line, cell)
            # A cell with a line break and a whole row's tabs has swallowed the rows below it.
            if "\n" in cell and layout.delimiter == "\t" and cell.count("\t") >= len(cells) - 1 > 0:
                raise file.fault(
                    line,
                    'a quoted cell seems to run on into other rows; write a quote in it as ""',
                )
    strays.warn(file)
    # pandas leaves the first column, its index, without a name.
    for index, column in enumerate(columns[1:], 1):
        if column.filled and not layout.header[index]:
            raise file.fault(
                layout.line, f"column {index + 1} has no name; name all in this one row"
            )
    return columns


def _column_names(file: TextFile, layout: TableLayout) -> list[str]:
    """The header's names in lower case, with underscores. Warns if the header is in doubt."""
    filled = [cell for cell in layout.header if cell]
    numbers = [cell for cell in filled if is_number(cell)]
    if len(numbers) == len(filled):
        raise file.fault(layout.line, "the header is missing; add a row of column names above")
    names = [
        "_".join(cell.lower().split()) or f"column_{position}"
        for position, cell in enumerate(layout.header, 1)
    ]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise file.fault(layout.line, f"two columns are called {name}; rename one")
        seen.add(name)
    may_be_a_sentence = len(names) == 1 and " " in layout.header[0]
    if layout.titles or numbers or may_be_a_sentence:
        above = ", and what stands above it for a title" if layout.titles else ""
        file.warn(layout.line, f"this is taken for the header ({', '.join(names):.200}){above}")
    return names


def _body(file: TextFile, layout: TableLayout) -> Iterator[NumberedCells]:
    """The rows below the header, each padded or trimmed to the header's length."""
    header = layout.header
    for line, cells in rows_of(file, layout.delimiter):
        if line <= layout.line:
            continue
        if not fits(cells, header):
            if len(cells) > len(header):
                advice = f"quote a cell that holds {layout.delimiter!r}"
            else:
                advice = "complete or remove it"
            noun = "cells" if len(cells) > 1 else "cell"
            raise file.fault(
                line,
                f"the row has {len(cells)} {noun}, but the header on line "
                f"{layout.line} has {span(header)}; {advice}",
            )
        if cells == header and layout.line:
            raise file.fault(line, "the header occurs again; remove this line")
        padded = cells + [""] * len(header)
        yield line, padded[: len(header)]
