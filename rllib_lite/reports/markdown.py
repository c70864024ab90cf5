"""Markdown in which text from users, environments and models stays text."""

import re
from collections.abc import Iterable, Sequence

_ASCII_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")


class Formatted(str):
    """Markdown of our own making, which `table` does not escape."""


def plain(value: object) -> str:
    """`value` on one line with all punctuation escaped, which is safe in a table's cell too."""
    line = " ".join(str(value).splitlines())
    return _ASCII_PUNCTUATION.sub(r"\\\g<0>", line)


def link(text: str, address: str) -> str:
    """A link whose text stays text. `address` must come from `links.py`."""
    return f"[{plain(text)}]({address})"


def block(text: str) -> str:
    """A code block whose fence is longer than any run of backticks inside."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table with every cell escaped, unless it is `Formatted`. None is an empty cell."""
    lines = [_escaped_cells(header), ["---"] * len(header)]
    lines += [_escaped_cells(row) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped_cells(row: Sequence[object]) -> list[str]:
    cells = []
    for cell in row:
        if isinstance(cell, Formatted):
            cells.append(str(cell))
        else:
            cells.append("" if cell is None else plain(cell))
    return cells
