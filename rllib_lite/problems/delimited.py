"""CSV and TSV, as spreadsheets and people save them.

The `csv` module reads them, not pyarrow: it knows the line that each record starts on.
"""

import contextlib
import csv
import itertools
import logging
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rllib_lite.errors import InputError
from rllib_lite.problems.cells import Column, converters, is_number
from rllib_lite.problems.lines import RECORD_LIMIT, TOO_LARGE, NumberedRow, fault, is_id, read_lines

_log = logging.getLogger(__name__)
_DELIMITERS = "\t,;|"
_SAMPLE_ROWS = 50
NumberedCells = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    line: int
    """The header's."""
    header: list[str]
    titles: list[int]
    """The lines above the header."""
    rank: tuple[float, ...]
    """Higher for a likelier reading."""
    doubtful: bool
    """Whether the header could as well be a title."""


class Tables:
    """Files of the same columns. Each is read twice: here for the types, then for the values."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {
            path: (layout, _survey(path, layout))
            for path in paths
            if (layout := _find_layout(path))
        }
        first: tuple[Path, set[str]] | None = None
        self._text: set[str] = set()
        for path, (layout, columns) in self._files.items():
            names = {columns[at].name for at in _kept(layout, columns)}
            first = first or (path, names)
            if odd := names ^ first[1]:
                raise fault(
                    path,
                    layout.line,
                    f"this file and {first[0]} differ in the column {min(odd)}; give all files "
                    "the same columns",
                )
            self._text |= {column.name for column in columns if column.is_text}

    def read(self, path: Path) -> Iterator[NumberedRow]:
        if path not in self._files:
            return
        layout, columns = self._files[path]
        convert, kept = (
            converters(path, layout.delimiter, columns, self._text),
            _kept(layout, columns),
        )
        for line, cells in _body(path, layout):
            yield line, {columns[at].name: convert[at](cells[at]) for at in kept}


def _kept(layout: _Layout, columns: list[Column]) -> list[int]:
    return [at for at, column in enumerate(columns) if layout.header[at] or column.filled]


def _survey(path: Path, layout: _Layout) -> list[Column]:
    columns = [Column(name) for name in _names(path, layout)]
    line, cells = 0, [""]
    for line, cells in _body(path, layout):
        for column, cell in zip(columns, cells, strict=True):
            column.see(line, cell)
            if "\n" in cell and layout.delimiter == "\t" and cell.count("\t") >= len(cells) - 1 > 0:
                raise fault(
                    path,
                    line,
                    'a quoted cell seems to run on into other rows; write a quote in it as ""',
                )
    if cells[0].lower().rstrip(":") in ("total", "totals", "grand total", "sum"):
        _log.warning("%s, line %d: this looks like a total, and is read as a problem.", path, line)
    # pandas leaves the first column, its index, without a name.
    for at, column in enumerate(columns[1:], 1):
        if column.filled and not layout.header[at]:
            raise fault(path, layout.line, f"column {at + 1} has no name; name all in this one row")
    return columns


def _rows(path: Path, delimiter: str) -> Iterator[NumberedCells]:
    """Every row that is not blank."""
    start, size = 1, 0

    def metered(lines: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > RECORD_LIMIT:
                raise fault(path, start, f"a quote is never closed, or {TOO_LARGE}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    reader = csv.reader(
        metered(read_lines(path)), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error:
        raise fault(
            path,
            start,
            'a quoted cell is never closed, or text follows it; write a quote in a cell as ""',
        ) from None


def _find_layout(path: Path) -> _Layout | None:
    """None if the file has no rows."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', next(read_lines(path), ""), re.IGNORECASE)
    layouts = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        sample: list[NumberedCells] = []
        with contextlib.suppress(InputError):  # A wrong delimiter breaks quotes.
            sample.extend(itertools.islice(_rows(path, delimiter), bool(declared), _SAMPLE_ROWS))
        if sample:
            layouts.append(_read_as(delimiter, sample))
    if not layouts:
        list(itertools.islice(_rows(path, ","), 2))  # Raises, unless the file is blank.
        return None
    best, *others = sorted(layouts, key=lambda layout: layout.rank, reverse=True)
    if others and others[0].rank == best.rank and best.rank[0] and best.delimiter != "\t":
        raise fault(
            path,
            best.line,
            f"both {best.delimiter!r} and {others[0].delimiter!r} could separate the columns; "
            f"say which with a first line such as sep={best.delimiter}",
        )
    if best.doubtful:
        raise fault(
            path,
            best.line,
            "a blank row follows this one, so it could be a title or the header; remove the "
            "title or the blank row",
        )
    return best


def _read_as(delimiter: str, sample: list[NumberedCells]) -> _Layout:
    width = max(statistics.multimode(_span(cells) for _, cells in sample))
    first_full = next(at for at, (_, cells) in enumerate(sample) if _span(cells) >= width)
    # A title has a single cell, or a blank row sets it off. Any other short row is the header.
    set_off = [at for at in range(1, first_full + 1) if sample[at][0] > sample[at - 1][0] + 1]
    at = max(set_off, default=0)
    while at < first_full and sum(map(bool, sample[at][1])) == 1:
        at += 1
    doubtful = _may_be_title(sample[at : at + 3])
    if doubtful and any(map(is_id, sample[at + 1][1])):
        at, doubtful = at + 1, False
    line, header = sample[at]
    fitting = [_fits(cells, header) for _, cells in sample[at + 1 :]] or [True]
    is_table = _span(header) > 1
    sound = fitting[0] and statistics.mean(fitting) > 0.5
    rank = (is_table and sound, is_table, -at, statistics.mean(fitting))
    return _Layout(delimiter, line, header, [line for line, _ in sample[:at]], rank, doubtful)


def _may_be_title(rows: list[NumberedCells]) -> bool:
    """Whether the first row alone is set off, has no id, and the second could be a header."""
    if len(rows) < 3:
        return False
    (first, top), (second, below), (third, _) = rows
    set_off = second > first + 1 and third == second + 1
    return set_off and not any(map(is_id, top)) and not any(map(is_number, below))


def _span(cells: list[str]) -> int:
    """How many cells there are up to the last filled one."""
    return next(at for at in range(len(cells), 0, -1) if cells[at - 1])


def _fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) or (
        _span(header) <= len(cells) and _span(cells) <= len(header)
    )


def _names(path: Path, layout: _Layout) -> list[str]:
    numbers = [cell for cell in layout.header if is_number(cell)]
    if len(numbers) == sum(map(bool, layout.header)):
        raise fault(path, layout.line, "the header is missing; add a row of column names above")
    names = [
        "_".join(cell.lower().split()) or f"column_{at}" for at, cell in enumerate(layout.header, 1)
    ]
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise fault(path, layout.line, f"two columns are called {name}; rename one")
        seen.add(name)
    if layout.titles or numbers:
        _log.warning(
            "%s: line %d is taken for the header (%.200s)%s.",
            path,
            layout.line,
            ", ".join(names),
            ", and what stands above it for a title" if layout.titles else "",
        )
    return names


def _body(path: Path, layout: _Layout) -> Iterator[NumberedCells]:
    header = layout.header
    for line, cells in _rows(path, layout.delimiter):
        if line <= layout.line:
            continue
        if not _fits(cells, header):
            advice = (
                f"quote a cell that holds {layout.delimiter!r}"
                if len(cells) > len(header)
                else "complete or remove it"
            )
            raise fault(
                path,
                line,
                f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header on line "
                f"{layout.line} has {_span(header)}; {advice}",
            )
        if cells == header:
            raise fault(path, line, "the header occurs again; remove this line")
        yield line, (cells + [""] * len(header))[: len(header)]
