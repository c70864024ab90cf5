"""Ids of problems and episodes, which stay the same when a program saves them as floats."""

import re
from decimal import Decimal

# Three zeros are left alone, because 1.000 and 1,000 are also ways to write a thousand.
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:[.,](?!000$)0+)?")
_LARGEST_EXACT_FLOAT = 2**53


def whole_number(value: object) -> int | None:
    """The integer that an id such as 1, 1.0, "1" or "1.0" stands for.

    Returns None for any other id, including codes with leading zeros such as "007".
    """
    if isinstance(value, bool):
        return None
    if isinstance(value, int):
        return value
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT
        return int(value) if is_exact else None
    if isinstance(value, Decimal):
        is_whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if is_whole else None
    if isinstance(value, str):
        match = _WHOLE_NUMBER.fullmatch(value)
        return int(match[1]) if match else None
    return None
