"""Reading the rows of a JSON Lines file, or of a table that is written as one JSON document.

JSON Lines are streamed. A document is held whole, so its size is limited.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from rllib_lite.errors import InputError
from rllib_lite.tables.lines import RECORD_LIMIT, NumberedRow, TextFile

_FORM = "write one JSON object on each line"
_WRAPPERS = {"data", "rows", "records", "items", "examples", "problems", "results"}
"""The keys under which an object may hold its array of rows beside other entries."""
DOCUMENT_LIMIT = 128 << 20
"""The most bytes of a file that has to be held whole."""


def read_json(file: TextFile) -> tuple[str, Iterator[NumberedRow]]:
    """The word for what the rows' numbers count, "line" or "entry", and the numbered rows."""
    if not _is_document(file):
        return "line", _json_lines(file)
    if file.path.stat().st_size > DOCUMENT_LIMIT:
        raise InputError(f"{file.path} is one JSON document of over 128 MiB; {_FORM}")
    document = _decoded(file, 1, "".join(file.lines(DOCUMENT_LIMIT)))
    rows = _rows_of_document(file, document)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{file.path}, entry {number}: {row!r:.40} is not an object; {_FORM}")
    return "entry", enumerate(rows, 1)


def _is_document(file: TextFile) -> bool:
    """Whether the file is one JSON document and not JSON Lines. Its ending may be wrong."""
    if file.path.suffix.lower() != ".json":
        first_line = next(_filled_lines(file, RECORD_LIMIT), "")
        return first_line in ("[", "{")
    if file.path.stat().st_size > DOCUMENT_LIMIT:  # It may still be JSON Lines by another name.
        with contextlib.suppress(InputError):
            first_rows = list(itertools.islice(_json_lines(file), 2))
            return len(first_rows) < 2
        return True
    first_lines = list(itertools.islice(_filled_lines(file, DOCUMENT_LIMIT), 2))
    if not first_lines:
        return False
    begins_with_whole_object = first_lines[0].startswith("{") and first_lines[0].endswith("}")
    return len(first_lines) == 1 or not begins_with_whole_object


def _filled_lines(file: TextFile, limit: int) -> Iterator[str]:
    """The lines that are not blank, stripped."""
    return filter(None, map(str.strip, file.lines(limit)))


def _json_lines(file: TextFile) -> Iterator[NumberedRow]:
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        row = _decoded(file, number, line.rstrip())
        if not isinstance(row, dict):
            raise file.fault(number, f"{line.strip():.40} is not an object; {_FORM}")
        yield number, row


def _decoded(file: TextFile, line: int, text: str) -> Any:
    """The value of JSON `text`, which begins on `line` of the file."""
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


def _rows_of_document(file: TextFile, document: Any) -> list[Any]:
    """The rows of an array, of an object round an array, or of one of pandas' orientations."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    pandas_rows = _pandas_rows(document)
    if pandas_rows is not None:
        return pandas_rows
    array_keys = [
        key for key, value in document.items() if isinstance(value, list) and _all_are(dict, value)
    ]
    if len(array_keys) == 1 and (len(document) == 1 or array_keys[0].lower() in _WRAPPERS):
        return document[array_keys[0]]
    values = list(document.values())
    if array_keys or _all_are(list, values) or _all_are(dict, values):
        raise InputError(
            f"{file.path} could be one problem or a table of them; write an array with an object "
            "for each problem"
        )
    return [document]


def _pandas_rows(document: dict[str, Any]) -> list[Any] | None:
    """The rows of a table in pandas' orientation "split", "index" or "columns". Otherwise None."""
    values = list(document.values())
    # "split" is {"columns": [name, ...], "data": [[value, ...], ...]}, perhaps with an "index".
    if document.keys() - {"index"} == {"columns", "data"} and _all_are(list, values):
        names = document["columns"]
        rows = document["data"]
        is_table = _all_are(str, names) and _all_are(list, rows)
        if is_table and all(len(row) == len(names) for row in rows):
            return [dict(zip(names, row, strict=True)) for row in rows]
    if not _all_are(dict, values):
        return None
    # "index" is {row number: {name: value}}.
    if all(key.isdecimal() for key in document):
        return values
    # "columns" is {name: {row number: value}}.
    row_keys = values[0].keys()
    has_row_numbers = bool(row_keys) and all(key.isdecimal() for key in row_keys)
    if has_row_numbers and all(column.keys() == row_keys for column in values):
        return [{name: column[key] for name, column in document.items()} for key in row_keys]
    return None


def _all_are(kind: type, values: list[Any]) -> bool:
    """Whether there are values, and all are of the type `kind`."""
    return bool(values) and all(isinstance(value, kind) for value in values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object as a dict. Left to itself, `json` keeps the last of a repeated key."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r} occurs twice; remove one")
        values[key] = value
    return values
