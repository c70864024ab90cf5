"""What the readers of text formats share: lines of bounded length, and records."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_lite.errors import InputError
from rllib_lite.text_files import encoding_of

RECORD_LIMIT = 4 << 20
"""The most characters, or in a binary format bytes, that one problem may have."""
TOO_LARGE = "the record is over 4 MiB; keep large data in files of its own, and their paths here"
_UNDECODED = re.compile("[\udc80-\udcff\0]")

NumberedRow = tuple[int, dict[str, Any]]
"""The line on which a problem starts, and its values."""


def fault(path: Path | str, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def is_id(name: str) -> bool:
    return name.strip().lower() == "id"


def read_lines(path: Path) -> Iterator[str]:
    """Each line, ending in a plain newline if in any. A longer one than a record is never held."""
    encoding, number = encoding_of(path), 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while line := file.readline(RECORD_LIMIT + 1):
                number += 1
                if len(line) > RECORD_LIMIT:
                    raise fault(path, number, TOO_LARGE)
                if _UNDECODED.search(line):
                    break
                # Files that were joined keep their byte order marks, and DOS ends one with ^Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")
            else:
                return
        except UnicodeDecodeError:
            number += 1
    name = encoding.removesuffix("-sig").upper()
    raise fault(path, number, f"this is not {name} text, as the rest is; save the file as UTF-8")
