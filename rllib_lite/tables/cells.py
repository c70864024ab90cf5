"""From the text of a table's cells to values. A column has one type, which all its cells decide."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from rllib_lite.tables.ids import whole_number
from rllib_lite.tables.lines import TextFile, is_id

MISSING = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"))
_TRUTH = {"true": True, "false": False}
_SPACERS = "\u00a0\u202f'"
# Codes, not quantities: 007, more digits than an int64 holds, 12E345 and +15551234567.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER = {
    mark: re.compile(
        rf"(?!\+[0-9]{{7,}}$)[-+\u2212]?(?=[{mark}]?[0-9])"
        rf"(0|[1-9][0-9]{{0,17}}|[1-9][0-9]{{0,2}}([{other}{_SPACERS}][0-9]{{3}}){{1,5}})?"
        rf"([{mark}][0-9]*)?([eE][-+]?[0-9]{{1,2}})?"
    )
    for mark, other in (".,", ",.")
}
"""By decimal mark. The other mark may set off thousands."""
_PLAIN = {
    mark: str.maketrans({mark: ".", "\u2212": "-"} | dict.fromkeys(other + _SPACERS))
    for mark, other in (".,", ",.")
}
_LIST_WITH_DECIMAL_COMMAS = re.compile(r"\[.*(\d,\d+ +-?\d|\d +-?\d+,\d)")
Example = tuple[int, str]


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


@dataclass
class Column:
    """What the cells seen so far allow the column to be."""

    name: str
    delimiter: str
    filled: int = 0
    numbers: int = 0
    truths: int = 0
    integers: int = 0
    """How many cells are whole numbers. In an id column, 1.0 is one too."""
    text: Example | None = None
    needs: dict[str, Example] = field(default_factory=dict)
    """For a decimal mark, a number that reads with no other."""
    either: Example | None = None
    """A number such as 1,234, whose value depends on the decimal mark."""
    has_both_marks: bool = False
    fractional: set[str] = field(default_factory=set)
    """The decimal marks by which some number has a fraction or an exponent."""
    marks_in_text: set[str] = field(default_factory=set)
    """The decimal marks in cells that are not single numbers, such as [0.5, 1] or [0,5 1,5]."""

    def see(self, line: int, cell: str) -> None:
        if cell.lower() in MISSING:
            return
        self.filled += 1
        if _INTEGER.fullmatch(cell) or (is_id(self.name) and whole_number(cell) is not None):
            self.integers += 1
            self.numbers += 1
        elif marks := [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]:
            self.numbers += 1
            self.fractional.update(mark for mark in marks if mark in cell or "e" in cell.lower())
            self.has_both_marks |= marks == [","] and "." in cell and "," in cell
            if len(marks) == 1:
                self.needs.setdefault(marks[0], (line, cell))
            elif "." in cell or "," in cell:
                self.either = self.either or (line, cell)
        else:
            self.truths += cell.lower() in _TRUTH
            self.text = self.text or (line, cell)
            if "." in cell:
                self.marks_in_text.add(".")
            elif _LIST_WITH_DECIMAL_COMMAS.match(cell):
                self.marks_in_text.add(",")

    @property
    def is_numeric(self) -> bool:
        return 0 < self.numbers == self.filled and not is_id(self.name)

    @property
    def is_pairs(self) -> bool:
        """Whether it holds the like of "3,4" in a file that would write a fraction as 3.4."""
        return (
            self.delimiter == ","
            and self.is_numeric
            and "," in self.needs
            and not self.has_both_marks
        )

    @property
    def is_text(self) -> bool:
        typed = self.integers if is_id(self.name) else max(self.numbers, self.truths)
        return typed < self.filled or self.is_pairs


def converters(
    file: TextFile, columns: Sequence[Column], text: Collection[str]
) -> list[Callable[[str], Any]]:
    """For each column, the function from a cell to its value. Those named in `text` stay text."""
    marks = {mark for column in columns if column.is_numeric for mark in column.needs}
    return [
        _number(_decimal_mark(file, column, marks), column)
        if column.is_numeric and column.name not in text
        else _other(file, column, column.name in text)
        for column in columns
    ]


def with_decimal_commas(columns: Sequence[Column]) -> set[str]:
    """The names of those columns of a file in whose lists a comma may be a decimal mark."""
    marks: set[str] = set()
    for column in columns:
        if column.is_numeric and not column.is_pairs:
            marks.update(column.needs)
        if "," in column.marks_in_text:
            marks.add(",")
    has_semicolons = any(column.delimiter == ";" for column in columns)
    if "," in marks or (has_semicolons and not marks):
        return {column.name for column in columns if "." not in column.marks_in_text}
    return set()


def _decimal_mark(file: TextFile, column: Column, in_file: set[str]) -> str:
    if len(column.needs) == 2:
        (first, one), (line, other) = sorted(column.needs.values())
        raise file.fault(
            line,
            f"{column.name} is {other} here but {one} on line {first}; use one decimal mark",
        )
    if "," in column.needs and column.delimiter not in ",;":
        line, cell = column.needs[","]
        file.warn(line, f"{column.name} is {cell}, whose comma is read as a decimal mark")
    if column.needs or not column.either:
        return next(iter(column.needs), ".")
    # Another column can confirm the usual mark, but not overrule it: 3,4 may be no number at all.
    (line, cell), usual = column.either, "," if column.delimiter == ";" else "."
    if in_file == {usual} or (usual in cell and not in_file):
        return usual
    whole, fraction = re.sub("[.,]", "", cell), cell.replace(",", ".")
    raise file.fault(
        line,
        f"{column.name} is {cell}, which could be {whole} or {fraction}; "
        f"write {whole} or {fraction}0, or for text use JSON Lines",
    )


def _number(mark: str, column: Column) -> Callable[[str], Any]:
    kind, plain = float if mark in column.fractional else int, _PLAIN[mark]
    return lambda cell: None if cell.lower() in MISSING else kind(cell.translate(plain))


def _integer_id(cell: str) -> int | str:
    integer = whole_number(cell)
    return cell if integer is None else integer


def _other(file: TextFile, column: Column, is_text: bool) -> Callable[[str], Any]:
    if is_id(column.name):
        return str if is_text else _integer_id
    if column.truths and not is_text:
        return lambda cell: _TRUTH.get(cell.lower())
    if column.text and column.numbers > column.filled / 2 and not column.text[1].isdecimal():
        line, cell = column.text
        file.warn(
            line,
            f"{column.name} is {cell!r:.40}, so that whole column is read as text, not as numbers",
        )
    if column.is_pairs:
        line, cell = column.needs[","]
        file.warn(
            line,
            f"{column.name} is {cell}, which is read as text; for a number write "
            f"{cell.replace(',', '.')}",
        )
    return str
