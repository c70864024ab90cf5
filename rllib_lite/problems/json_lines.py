"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.problems.lines import NumberedRow, fault, read_lines

_FORM = "write one JSON object on each line"


def read_json_lines(path: Path) -> Iterator[NumberedRow]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line.rstrip())
        except json.JSONDecodeError as error:
            raise fault(path, number, f"{error.msg} at column {error.colno}; {_FORM}") from None
        except ValueError as error:
            raise fault(path, number, str(error)) from None
        except RecursionError:
            raise fault(path, number, "its lists or objects nest too deeply") from None
        if not isinstance(row, dict):
            raise fault(path, number, f"{line.strip():.40} is not an object; {_FORM}")
        yield number, row


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} occurs twice; remove one")
        values[key] = value
    return values
