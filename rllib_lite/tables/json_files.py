"""JSON Lines, and the layouts in which programs write a table as one JSON document."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from rllib_lite.errors import InputError
from rllib_lite.tables.lines import NumberedRow, TextFile

_FORM = "write one JSON object on each line"
_WRAPPERS = {"data", "rows", "records", "items", "examples", "problems", "results"}
DOCUMENT_LIMIT = 128 << 20
"""The most bytes of a file that has to be held whole."""


def read_json(file: TextFile) -> tuple[str, Iterator[NumberedRow]]:
    """What the rows' numbers count, and the rows."""
    if not _is_document(file):
        return "line", _lines(file)
    if file.path.stat().st_size > DOCUMENT_LIMIT:
        raise InputError(f"{file.path} is one JSON document of over 128 MiB; {_FORM}")
    rows = _table(file, _decoded(file, 1, "".join(file.lines(DOCUMENT_LIMIT))))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{file.path}, entry {number}: {row!r:.40} is not an object; {_FORM}")
    return "entry", enumerate(rows, 1)


def _is_document(file: TextFile) -> bool:
    if file.path.suffix.lower() != ".json":
        return next(filter(str.strip, file.lines()), "").strip() in ("[", "{")
    if file.path.stat().st_size > DOCUMENT_LIMIT:  # It may still be JSON Lines by another name.
        with contextlib.suppress(InputError):
            return len(list(itertools.islice(_lines(file), 2))) < 2
        return True
    first, *more = [*itertools.islice(filter(str.strip, file.lines(DOCUMENT_LIMIT)), 2)] or [""]
    is_whole = first.lstrip().startswith("{") and first.rstrip().endswith("}")
    return bool(first) and not (more and is_whole)


def _lines(file: TextFile) -> Iterator[NumberedRow]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            if not isinstance(row := _decoded(file, number, line.rstrip()), dict):
                raise file.fault(number, f"{line.strip():.40} is not an object; {_FORM}")
            yield number, row


def _decoded(file: TextFile, line: int, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise file.fault(
            line + error.lineno - 1, f"{error.msg} at column {error.colno}; {_FORM}"
        ) from None
    except ValueError as error:
        raise file.fault(line, str(error)) from None
    except RecursionError:
        raise file.fault(line, "its lists or objects nest too deeply") from None


def _table(file: TextFile, document: Any) -> list[Any]:
    """The rows of an array, of an object round an array, or of one of pandas' orientations."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if document.keys() - {"index"} == {"columns", "data"} and _all(list, values):
        columns, data = document["columns"], document["data"]
        if _all(str, columns) and _all(list, data) and {*map(len, data)} == {len(columns)}:
            return [dict(zip(columns, row, strict=True)) for row in data]
    if _all(dict, values):
        if all(map(str.isdecimal, document)):
            return values
        index = values[0].keys()
        if index and all(map(str.isdecimal, index)) and all(own.keys() == index for own in values):
            return [{name: column[at] for name, column in document.items()} for at in index]
    arrays = [name for name, own in document.items() if isinstance(own, list) and _all(dict, own)]
    if len(arrays) == 1 and (len(document) == 1 or arrays[0].lower() in _WRAPPERS):
        return document[arrays[0]]
    if arrays or _all(list, values) or _all(dict, values):
        raise InputError(
            f"{file.path} could be one problem or a table of them; write an array with an object "
            "for each problem"
        )
    return [document]


def _all(kind: type, values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, kind) for value in values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} occurs twice; remove one")
        values[key] = value
    return values
