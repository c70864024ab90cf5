"""Which character separates a table's columns, and which line is its header.

Libraries that detect a dialect choose a delimiter for any file, and find no title above a header.
Here a file that can be read in two ways is refused, or a warning says how it is read.
"""

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rllib_lite.errors import InputError
from rllib_lite.tables.cells import is_number
from rllib_lite.tables.lines import RECORD_LIMIT, TOO_LARGE, TextFile, is_id

_DELIMITERS = "\t,;|"
"""The delimiters that are tried. Of two that rank alike, the earlier comes first."""
_ONE_COLUMN = "\x1f"
"""A delimiter that no text holds, so that each row is one cell, which may be quoted."""
_PLAIN_LINES = ""
"""Stands for no delimiter at all: each line is one cell, and quotes are text too."""
_SAMPLE_ROWS = 50
_PROSE = re.compile(r".*[?!]|(\S+\s+){4}.*", re.DOTALL)
"""A sentence and no column name: it ends in ? or !, or has five words or more."""
_USUAL_COLUMN_NAMES = {"prompt", "question", "text", "input", "instruction", "id"}
NumberedCells = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


class Rank(NamedTuple):
    """How likely a reading of a file is. Ranks compare field by field, and higher is likelier."""

    is_sound_table: bool = False
    """Whether the header has several columns, and the first row and most rows fit it."""
    has_columns: bool = False
    """Whether the header has several columns."""
    minus_title_rows: int = 0
    fitting_share: float = 0.0
    """The share of the sampled rows that fit the header."""


@dataclass(frozen=True)
class TableLayout:
    """One way to read a file as a table."""

    delimiter: str
    line: int
    """The header's line, or 0 for a list of prompts that has no header."""
    header: list[str]
    titles: list[int]
    """The lines above the header."""
    rank: Rank
    doubtful: bool
    """Whether the header could as well be a title."""


def rows_of(file: TextFile, delimiter: str) -> Iterator[NumberedCells]:
    """Every row that is not blank, with its cells stripped."""
    if delimiter == _PLAIN_LINES:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                yield number, [line.strip()]
        return
    row_start = 1
    row_size = 0

    def size_limited(lines: Iterable[str]) -> Iterator[str]:
        """Keeps a quote that is never closed from pulling the rest of the file into one row."""
        nonlocal row_size
        for line in lines:
            row_size += len(line)
            if row_size > RECORD_LIMIT:
                raise file.fault(row_start, f"a quote is never closed, or {TOO_LARGE}")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    reader = csv.reader(
        size_limited(file.lines()), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield row_start, cells
            row_start = reader.line_num + 1
            row_size = 0
    except csv.Error:
        raise file.fault(
            row_start,
            'a quoted cell is never closed, or text follows it; write a quote in a cell as ""',
        ) from None


def find_layout(file: TextFile) -> TableLayout | None:
    """The likeliest layout of a file, or None if it has no rows. Raises if it is ambiguous."""
    # Excel's way to declare the delimiter is a first line such as sep=;
    declaration = re.fullmatch(r'"?sep=(.)"?\s*', next(file.lines(), ""), re.IGNORECASE)
    if declaration:
        layouts = _ranked_layouts(file, declaration[1], skipped_rows=1)
    else:
        layouts = _ranked_layouts(file, _DELIMITERS, skipped_rows=0)
        one_column = _as_one_column(file, layouts[0] if layouts else None)
        if one_column:
            return one_column
    if not layouts:
        list(itertools.islice(rows_of(file, ","), 2))  # Raises, unless the file is blank.
        return None
    best, *others = layouts
    is_tied = bool(others) and others[0].rank == best.rank
    if is_tied and best.rank.is_sound_table and best.delimiter != "\t":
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


def _ranked_layouts(file: TextFile, delimiters: str, skipped_rows: int) -> list[TableLayout]:
    """The layout that each delimiter gives to the file's first rows, the likeliest first."""
    layouts = []
    for delimiter in delimiters:
        sample: list[NumberedCells] = []
        # A wrong delimiter breaks quotes. The rows before the break stay in the sample.
        with contextlib.suppress(InputError):
            sample.extend(itertools.islice(rows_of(file, delimiter), skipped_rows, _SAMPLE_ROWS))
        if sample:
            layouts.append(_layout_with(delimiter, sample))
    return sorted(layouts, key=lambda layout: layout.rank, reverse=True)


def _as_one_column(file: TextFile, table: TableLayout | None) -> TableLayout | None:
    """The layout of a file whose commas are those of sentences, or None for any other file.

    `table` is the likeliest reading with a delimiter.
    """
    sample = itertools.islice(rows_of(file, _PLAIN_LINES), _SAMPLE_ROWS)
    lines = {number: cells[0] for number, cells in sample}
    if not lines:
        return None
    first_line, first_text = next(iter(lines.items()))
    is_word = first_text.isidentifier()
    is_usual_name = first_text.lower() in _USUAL_COLUMN_NAMES
    is_sound_table = table is not None and table.rank.is_sound_table
    signs = _signs_of_a_sentence(table, lines) if table else 0

    if file.path.suffix.lower() == ".txt" and (signs or not is_sound_table):
        later_texts = list(lines.values())[1:]
        heads_numbers = is_word and all(is_number(text) for text in later_texts)
        if is_usual_name or heads_numbers:
            return _one_column_layout(_PLAIN_LINES, first_line, first_text)
        if is_word or is_sound_table:
            file.warn(first_line, "this is read as the first prompt. A table needs the ending .csv")
        return _one_column_layout(_PLAIN_LINES, 0, "prompt")

    # What the table takes for its title may be the name of a column of sentences.
    signs_needed = 1 if is_word else 2
    if table and table.titles and table.delimiter not in first_text and signs >= signs_needed:
        if not is_usual_name:
            file.warn(
                first_line,
                "this is read as the name of the only column; remove it if it is a title",
            )
        return _one_column_layout(_ONE_COLUMN, first_line, first_text)
    return None


def _one_column_layout(delimiter: str, header_line: int, name: str) -> TableLayout:
    return TableLayout(delimiter, header_line, [name], titles=[], rank=Rank(), doubtful=False)


def _signs_of_a_sentence(table: TableLayout, lines: dict[int, str]) -> int:
    """How many signs there are, from 0 to 2, that the table's header is really a sentence."""
    if not table.rank.has_columns or table.delimiter == "\t":
        return 0
    has_prose = any(_PROSE.fullmatch(cell) for cell in table.header)
    has_space_after_delimiter = f"{table.delimiter} " in lines.get(table.line, "")
    return sum((has_prose, has_space_after_delimiter))


def _layout_with(delimiter: str, sample: list[NumberedCells]) -> TableLayout:
    """Find the header among rows that were split at `delimiter`, and rank that reading."""
    lines = [line for line, _ in sample]
    rows = [cells for _, cells in sample]
    header_index = _first_row_below_titles(lines, rows)
    doubtful = _may_be_title(sample[header_index : header_index + 3])
    if doubtful and any(is_id(cell) for cell in rows[header_index + 1]):
        header_index += 1
        doubtful = False
    header = rows[header_index]
    row_fits = [fits(cells, header) for cells in rows[header_index + 1 :]] or [True]
    fitting_share = statistics.mean(row_fits)
    has_columns = span(header) > 1
    rank = Rank(
        is_sound_table=has_columns and row_fits[0] and fitting_share > 0.5,
        has_columns=has_columns,
        minus_title_rows=-header_index,
        fitting_share=fitting_share,
    )
    titles = lines[:header_index]
    return TableLayout(delimiter, lines[header_index], header, titles, rank, doubtful)


def _first_row_below_titles(lines: list[int], rows: list[list[str]]) -> int:
    """The index of the first of `rows` that is no title or comment. `lines` are their lines."""
    usual_width = max(statistics.multimode(span(cells) for cells in rows))
    first_full = next(index for index, cells in enumerate(rows) if span(cells) >= usual_width)
    # A title has a single cell, or a blank row sets it off. Any other short row is the header.
    after_blanks = [
        index for index in range(1, first_full + 1) if lines[index] > lines[index - 1] + 1
    ]
    index = max(after_blanks, default=0)
    while index < first_full and sum(1 for cell in rows[index] if cell) == 1:
        index += 1
    # A comment is no header either, unless numbers follow it, as they do in NumPy's files.
    while is_comment(rows[index]) and index + 1 < len(rows):
        if any(is_number(cell) for cell in rows[index + 1]):
            break
        index += 1
    return index


def _may_be_title(rows: list[NumberedCells]) -> bool:
    """Whether the first row alone is set off, has no id, and the second could be a header."""
    if len(rows) < 3:
        return False
    first_line, first_cells = rows[0]
    second_line, second_cells = rows[1]
    third_line, _ = rows[2]
    is_set_off = second_line > first_line + 1 and third_line == second_line + 1
    first_has_id = any(is_id(cell) for cell in first_cells)
    second_has_numbers = any(is_number(cell) for cell in second_cells)
    return is_set_off and not first_has_id and not second_has_numbers


def is_comment(cells: list[str]) -> bool:
    """Whether a row begins like a comment. A name such as #id, with no space, does not."""
    return cells[0].startswith(("#", "//")) and " " in cells[0]


def span(cells: list[str]) -> int:
    """How many cells there are up to the last filled one."""
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1])


def fits(cells: list[str], header: list[str]) -> bool:
    """Whether a row is as long as the header, apart from blank cells at the end of either."""
    return len(cells) == len(header) or (span(header) <= len(cells) and span(cells) <= len(header))
