"""Which character separates a table's columns, and which line is its header.

Libraries that detect a dialect choose a delimiter for any file, and find no title above a header.
Here a file that can be read in two ways is refused, or the reading is said.
"""

import contextlib
import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rllib_lite.errors import InputError
from rllib_lite.tables.cells import is_number
from rllib_lite.tables.lines import RECORD_LIMIT, TOO_LARGE, TextFile, is_id

_DELIMITERS = "\t,;|"
_ONE_COLUMN, _PLAIN_LINES = "\x1f", ""
"""Delimiters that no text holds. With the second, quotes are text too."""
_SAMPLE_ROWS = 50
_PROSE = re.compile(r".*[?!]|(\S+\s+){4}.*", re.DOTALL)
_COLUMN_NAMES = {"prompt", "question", "text", "input", "instruction", "id"}
NumberedCells = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    line: int
    """The header's, or 0 for a list of prompts that has none."""
    header: list[str]
    titles: list[int]
    """The lines above the header."""
    rank: tuple[float, ...]
    """Higher for a likelier reading."""
    doubtful: bool
    """Whether the header could as well be a title."""


def rows_of(file: TextFile, delimiter: str) -> Iterator[NumberedCells]:
    """Every row that is not blank."""
    if delimiter == _PLAIN_LINES:
        yield from ((at, [line.strip()]) for at, line in enumerate(file.lines(), 1) if line.strip())
        return
    start, size = 1, 0

    def metered(lines: Iterable[str]) -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > RECORD_LIMIT:
                raise file.fault(start, f"a quote is never closed, or {TOO_LARGE}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    reader = csv.reader(
        metered(file.lines()), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error:
        raise file.fault(
            start,
            'a quoted cell is never closed, or text follows it; write a quote in a cell as ""',
        ) from None


def find_layout(file: TextFile) -> TableLayout | None:
    """None if the file has no rows."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', next(file.lines(), ""), re.IGNORECASE)
    layouts = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        sample: list[NumberedCells] = []
        with contextlib.suppress(InputError):  # A wrong delimiter breaks quotes.
            sample.extend(itertools.islice(rows_of(file, delimiter), bool(declared), _SAMPLE_ROWS))
        if sample:
            layouts.append(_read_as(delimiter, sample))
    layouts.sort(key=lambda layout: layout.rank, reverse=True)
    if not declared and (single := _as_one_column(file, layouts[0] if layouts else None)):
        return single
    if not layouts:
        list(itertools.islice(rows_of(file, ","), 2))  # Raises, unless the file is blank.
        return None
    best, *others = layouts
    if others and others[0].rank == best.rank and best.rank[0] and best.delimiter != "\t":
        raise file.fault(
            best.line,
            f"both {best.delimiter!r} and {others[0].delimiter!r} could separate the columns; "
            f"say which with a first line such as sep={best.delimiter}",
        )
    if best.doubtful:
        raise file.fault(
            best.line,
            "a blank row follows this one, so it could be a title or the header; remove the "
            "title or the blank row",
        )
    if span(best.header) == 1 and _PROSE.fullmatch(best.header[0]):
        raise file.fault(best.line, "this is no column name; add a line above, such as prompt")
    return best


def _as_one_column(file: TextFile, table: TableLayout | None) -> TableLayout | None:
    """The layout of a file whose commas are those of sentences. `table` is the other reading."""
    lines = {
        at: text for at, (text,) in itertools.islice(rows_of(file, _PLAIN_LINES), _SAMPLE_ROWS)
    }
    if not lines:
        return None
    first, top = next(iter(lines.items()))
    is_word = top.isidentifier()
    has_columns = table is not None and span(table.header) > 1
    signs = 0  # That what would be the table's header is a sentence.
    if table and has_columns and table.delimiter != "\t":
        signs += any(map(_PROSE.fullmatch, table.header))
        signs += f"{table.delimiter} " in lines.get(table.line, "")
    one = TableLayout(_ONE_COLUMN, first, [top], [], (), doubtful=False)
    if file.path.suffix.lower() == ".txt" and (
        signs or not (table and has_columns and table.rank[0])
    ):
        heads_numbers = is_word and all(map(is_number, [*lines.values()][1:]))
        if top.lower() in _COLUMN_NAMES or heads_numbers:
            return dataclasses.replace(one, delimiter=_PLAIN_LINES)
        if is_word or (table and has_columns and table.rank[0]):
            file.warn(first, "this is read as the first prompt. A table needs the ending .csv")
        return TableLayout(_PLAIN_LINES, 0, ["prompt"], [], (), doubtful=False)
    if table and table.titles and table.delimiter not in top and signs + is_word >= 2:
        if top.lower() not in _COLUMN_NAMES:
            file.warn(
                first, "this is read as the name of the only column; remove it if it is a title"
            )
        return one
    return None


def _read_as(delimiter: str, sample: list[NumberedCells]) -> TableLayout:
    width = max(statistics.multimode(span(cells) for _, cells in sample))
    first_full = next(at for at, (_, cells) in enumerate(sample) if span(cells) >= width)
    # A title has a single cell, or a blank row sets it off. Any other short row is the header.
    set_off = [at for at in range(1, first_full + 1) if sample[at][0] > sample[at - 1][0] + 1]
    at = max(set_off, default=0)
    while at < first_full and sum(map(bool, sample[at][1])) == 1:
        at += 1
    # A comment is no header either, unless numbers follow it, as they do in NumPy's files.
    while (
        is_comment(sample[at][1])
        and sample[at + 1 :]
        and not any(map(is_number, sample[at + 1][1]))
    ):
        at += 1
    doubtful = _may_be_title(sample[at : at + 3])
    if doubtful and any(map(is_id, sample[at + 1][1])):
        at, doubtful = at + 1, False
    line, header = sample[at]
    fitting = [fits(cells, header) for _, cells in sample[at + 1 :]] or [True]
    is_table = span(header) > 1
    sound = fitting[0] and statistics.mean(fitting) > 0.5
    rank = (is_table and sound, is_table, -at, statistics.mean(fitting))
    return TableLayout(delimiter, line, header, [line for line, _ in sample[:at]], rank, doubtful)


def _may_be_title(rows: list[NumberedCells]) -> bool:
    """Whether the first row alone is set off, has no id, and the second could be a header."""
    if len(rows) < 3:
        return False
    (first, top), (second, below), (third, _) = rows
    set_off = second > first + 1 and third == second + 1
    return set_off and not any(map(is_id, top)) and not any(map(is_number, below))


def is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "//")) and " " in cells[0]


def span(cells: list[str]) -> int:
    """How many cells there are up to the last filled one."""
    return next(at for at in range(len(cells), 0, -1) if cells[at - 1])


def fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) or (span(header) <= len(cells) and span(cells) <= len(header))
