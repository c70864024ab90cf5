"""Turning the text of a CSV file's cells into numbers, booleans, ids or text.

A column has one type, which all its cells decide. On a first pass over the file, a `Column`
gathers the evidence. `converters` then chooses the function that reads each column's cells.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rllib_lite.tables.ids import whole_number
from rllib_lite.tables.lines import TextFile, is_id

MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"))
"""The ways in which programs and people write a missing value, in lower case."""
_BOOLEANS = {"true": True, "false": False}
_SPACERS = "\u00a0\u202f'"
"""No-break spaces and the apostrophe, which may set off thousands with either decimal mark."""
_THOUSANDS_MARK = {".": ",", ",": "."}
"""For each decimal mark, the other mark, which may set off thousands."""
# Codes, not quantities: 007, more digits than an int64 holds, 12E345 and +15551234567.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER = {
    mark: re.compile(
        r"(?!\+[0-9]{7,}$)"  # No telephone number.
        rf"[-+\u2212]?(?=[{mark}]?[0-9])"  # A sign, and at least one digit.
        rf"(0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}([{thousands}{_SPACERS}][0-9]{{3}}){{1,5}})?"
        rf"([{mark}][0-9]*)?"  # The fraction.
        r"([eE][-+]?[0-9]{1,2})?"  # The exponent.
    )
    for mark, thousands in _THOUSANDS_MARK.items()
}
"""The pattern of a number, for each decimal mark."""
_TO_PYTHON_SYNTAX = {
    mark: str.maketrans({mark: ".", "\u2212": "-"} | dict.fromkeys(thousands + _SPACERS))
    for mark, thousands in _THOUSANDS_MARK.items()
}
"""For each decimal mark, the translation after which `int` or `float` reads a number."""
_LIST_WITH_DECIMAL_COMMAS = re.compile(r"\[.*(\d,\d+ +-?\d|\d +-?\d+,\d)")
Converter = Callable[[str], Any]


class Example(NamedTuple):
    """A cell that a message can point to."""

    line: int
    cell: str


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


@dataclass
class Column:
    """What the cells seen so far allow the column to be."""

    name: str
    delimiter: str
    filled: int = 0
    """How many cells are not missing."""
    numbers: int = 0
    booleans: int = 0
    integers: int = 0
    """How many cells are whole numbers. In an id column, 1.0 is one too."""
    first_text: Example | None = None
    """The first filled cell that is not a number."""
    required_marks: dict[str, Example] = field(default_factory=dict)
    """For a decimal mark, a number that reads with no other."""
    ambiguous: Example | None = None
    """A number such as 1,234, whose value depends on the decimal mark."""
    has_both_marks: bool = False
    """Whether some number has points for thousands and a decimal comma, as 1.234,5 does."""
    fractional_marks: set[str] = field(default_factory=set)
    """The decimal marks by which some number has a fraction or an exponent."""
    marks_in_text: set[str] = field(default_factory=set)
    """The decimal marks in cells that are not single numbers, such as [0.5, 1] or [0,5 1,5]."""

    def see(self, line: int, cell: str) -> None:
        """Add one cell to the evidence."""
        if cell.lower() in MISSING:
            return
        self.filled += 1
        if _INTEGER.fullmatch(cell) or (is_id(self.name) and whole_number(cell) is not None):
            self.integers += 1
            self.numbers += 1
            return
        possible_marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
        if possible_marks:
            self._see_number(line, cell, possible_marks)
        else:
            self._see_text(line, cell)

    def _see_number(self, line: int, cell: str, possible_marks: list[str]) -> None:
        self.numbers += 1
        for mark in possible_marks:
            if mark in cell or "e" in cell.lower():
                self.fractional_marks.add(mark)
        if possible_marks == [","] and "." in cell and "," in cell:
            self.has_both_marks = True
        if len(possible_marks) == 1:
            if possible_marks[0] not in self.required_marks:
                self.required_marks[possible_marks[0]] = Example(line, cell)
        elif self.ambiguous is None and ("." in cell or "," in cell):
            self.ambiguous = Example(line, cell)

    def _see_text(self, line: int, cell: str) -> None:
        if cell.lower() in _BOOLEANS:
            self.booleans += 1
        if self.first_text is None:
            self.first_text = Example(line, cell)
        if "." in cell:
            self.marks_in_text.add(".")
        elif _LIST_WITH_DECIMAL_COMMAS.match(cell):
            self.marks_in_text.add(",")

    @property
    def is_numeric(self) -> bool:
        """Whether the column has numbers and nothing else, and is not the id."""
        return 0 < self.numbers == self.filled and not is_id(self.name)

    @property
    def is_pairs(self) -> bool:
        """Whether it holds the like of "3,4" in a file that would write a fraction as 3.4."""
        return (
            self.delimiter == ","
            and self.is_numeric
            and "," in self.required_marks
            and not self.has_both_marks
        )

    @property
    def is_text(self) -> bool:
        """Whether no other type fits all of the column's cells."""
        typed_cells = self.integers if is_id(self.name) else max(self.numbers, self.booleans)
        return typed_cells < self.filled or self.is_pairs


def converters(file: TextFile, columns: Sequence[Column], text: Collection[str]) -> list[Converter]:
    """For each column, the function from a cell to its value. Those named in `text` stay text."""
    marks_in_file: set[str] = set()
    for column in columns:
        if column.is_numeric:
            marks_in_file.update(column.required_marks)
    functions = []
    for column in columns:
        stays_text = column.name in text
        if column.is_numeric and not stays_text:
            mark = _decimal_mark(file, column, marks_in_file)
            functions.append(_number_converter(mark, column))
        else:
            functions.append(_non_number_converter(file, column, stays_text))
    return functions


def with_decimal_commas(columns: Sequence[Column]) -> set[str]:
    """The names of those columns of a file in whose lists a comma may be a decimal mark."""
    marks: set[str] = set()
    for column in columns:
        if column.is_numeric and not column.is_pairs:
            marks.update(column.required_marks)
        if "," in column.marks_in_text:
            marks.add(",")
    has_semicolons = any(column.delimiter == ";" for column in columns)
    if "," in marks or (has_semicolons and not marks):
        return {column.name for column in columns if "." not in column.marks_in_text}
    return set()


def _decimal_mark(file: TextFile, column: Column, marks_in_file: set[str]) -> str:
    """The decimal mark of a numeric column. Raises if its cells disagree or leave it open."""
    required = column.required_marks
    if len(required) == 2:
        earlier, later = sorted(required.values())
        raise file.fault(
            later.line,
            f"{column.name} is {later.cell} here but {earlier.cell} on line {earlier.line}; "
            "use one decimal mark",
        )
    if "," in required:
        if column.delimiter not in ",;":
            line, cell = required[","]
            file.warn(line, f"{column.name} is {cell}, whose comma is read as a decimal mark")
        return ","
    if "." in required or column.ambiguous is None:
        return "."

    line, cell = column.ambiguous
    usual_mark = "," if column.delimiter == ";" else "."
    # Another column can confirm the usual mark, but not overrule it: 3,4 may be no number at all.
    if marks_in_file == {usual_mark} or (usual_mark in cell and not marks_in_file):
        return usual_mark
    as_integer = re.sub("[.,]", "", cell)
    as_fraction = cell.replace(",", ".")
    raise file.fault(
        line,
        f"{column.name} is {cell}, which could be {as_integer} or {as_fraction}; "
        f"write {as_integer} or {as_fraction}0, or for text use JSON Lines",
    )


def _number_converter(mark: str, column: Column) -> Converter:
    number_type = float if mark in column.fractional_marks else int
    translation = _TO_PYTHON_SYNTAX[mark]

    def convert(cell: str) -> float | None:
        if cell.lower() in MISSING:
            return None
        return number_type(cell.translate(translation))

    return convert


def _integer_id(cell: str) -> int | str:
    integer = whole_number(cell)
    return cell if integer is None else integer


def _non_number_converter(file: TextFile, column: Column, stays_text: bool) -> Converter:
    """The converter for ids, booleans or text. Warns where text may have been meant as numbers."""
    if is_id(column.name):
        return str if stays_text else _integer_id
    if column.booleans and not stays_text:
        return lambda cell: _BOOLEANS.get(cell.lower())
    is_mostly_numbers = column.numbers > column.filled / 2
    if column.first_text and is_mostly_numbers and not column.first_text.cell.isdecimal():
        line, cell = column.first_text
        file.warn(
            line,
            f"{column.name} is {cell!r:.40}, so that whole column is read as text, not as numbers",
        )
    if column.is_pairs:
        line, cell = column.required_marks[","]
        file.warn(
            line,
            f"{column.name} is {cell}, which is read as text; for a number write "
            f"{cell.replace(',', '.')}",
        )
    return str
