"""Numbers and lists of numbers in text, as Python, NumPy, PyTorch and spreadsheets print them."""

import math
import re

from rllib_lite.tables.cells import MISSING

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0} | dict.fromkeys(MISSING, math.nan)
_NUMPY_BOOL = re.compile(r"\b(?:np|numpy)\.(true|false)_")
_CONSTRUCTOR = re.compile(r"\b(?:(?:np|numpy|torch)\.)?(?:array|tensor|(?:float|u?int)\d+)\(")
_KEYWORD_ARGUMENT = re.compile(
    r",\s*(?:dtype|device|grad_fn|requires_grad|shape)=(?:\([^()]*\)|[^,()]+)"
)
# A number in round brackets is no list: accountants write -1.5 as (1.5).
_LIST_START = re.compile(r"\[|\(.*,")
_COMMA_BETWEEN_DIGITS = re.compile(r"\d,\d")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_UNCLEAR_COMMAS = (
    "a comma in it could be a decimal mark or could separate numbers. Write decimal points, and "
    "a space after each comma, as in [0.5, 1.5]"
)


class UnclearCellError(ValueError):
    """A cell cannot be read with certainty. The message gives the cause and the way out."""


def read_numbers(cell: str, decimal_commas: bool) -> list[float]:
    """The numbers in a cell, with NaN for a missing one. Raises ValueError for other text.

    Args:
        cell: Text such as "0.5", "true", "[0.5 1.5]" or "array([0.5, 1.5], dtype=float32)".
        decimal_commas: Whether the cell's file suggests that it writes 0.5 as 0,5.
    """
    text = cell.strip().lower().replace("\u2212", "-")
    text = _NUMPY_BOOL.sub(r"\1", text)
    text = _KEYWORD_ARGUMENT.sub("", text)
    text = _CONSTRUCTOR.sub("[", text)
    if not _LIST_START.match(text):
        return [_number(text)]
    if "..." in text:
        raise UnclearCellError(
            "the dots stand for numbers that were not printed. Save the array's tolist(), or "
            "use Parquet"
        )
    numbers = []
    for innermost_list in re.split(r"[][()]", text):
        for word in _entries(innermost_list.strip(", \t\n"), decimal_commas):
            numbers.append(_number(word))
    return numbers


def _number(word: str) -> float:
    return _WORDS[word] if word in _WORDS else float(word)


def _entries(text: str, decimal_commas: bool) -> list[str]:
    """Split the text between a list's brackets into entries, which get decimal points."""
    at_every_comma = re.findall(r"[^\s,;]+", text)
    if not _COMMA_BETWEEN_DIGITS.search(text):
        return at_every_comma

    words = [word.rstrip(",") for word in re.findall(r"[^\s;]+", text)]
    if len(words) == 1:
        # Only commas separate anything. In JSON, [0,5] is two numbers.
        if decimal_commas and "." not in text:
            raise UnclearCellError(_UNCLEAR_COMMAS)
        return at_every_comma

    if "." in text or any(word.count(",") > 1 for word in words):
        raise UnclearCellError(_UNCLEAR_COMMAS)
    if not decimal_commas:
        # [1,2; 3,4] may be a matrix, [1, 2,3] careless typing, and [1,250 2,500] thousands.
        is_separated_by_spaces = re.search(r";|,\s", text) is None
        may_be_thousands = all(_THOUSANDS.fullmatch(word) for word in words if "," in word)
        if may_be_thousands or not is_separated_by_spaces:
            raise UnclearCellError(_UNCLEAR_COMMAS)
    return [word.replace(",", ".") for word in words if word]
