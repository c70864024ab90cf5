"""Reading a text file line by line, for the CSV and JSON readers.

No line is held beyond a size limit, and every error and warning names the file and the line.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_lite.base.encodings import encoding_of
from rllib_lite.errors import InputError, harmless

_log = logging.getLogger(__name__)
RECORD_LIMIT = 4 << 20
"""The most characters, or in a binary format bytes, that one problem may have."""
TOO_LARGE = "the record is over 4 MiB; keep large data in files of its own, and their paths here"
_UNDECODED = re.compile("[\udc80-\udcff\0]")
"""What `surrogateescape` leaves for a byte that it cannot decode, and NUL, which is no text."""

NumberedRow = tuple[int, dict[str, Any]]
"""The line on which a problem starts, and its values."""


def is_id(name: str) -> bool:
    """Whether a column with this name holds the problems' ids."""
    return name.strip().lower() == "id"


@dataclass(frozen=True)
class TextFile:
    """A text file whose encoding is settled."""

    path: Path
    encoding: str
    setting: str
    """The setting or option in which the user can name the encoding, for messages."""

    @classmethod
    def at(cls, path: Path, encoding: str | None, setting: str) -> "TextFile":
        """The file at `path`. Its encoding is detected if `encoding` is None."""
        if encoding:
            return cls(path, encoding, setting)
        detected = encoding_of(path)
        if not detected:
            raise InputError(
                f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252; save it as UTF-8 "
                f"text, or name its encoding in {setting}, such as cp1251"
            )
        if detected == "cp1252":  # Any other code page may pass for this one.
            _log.warning("%s is read as Windows-1252. If it is not, set %s.", path, setting)
        return cls(path, detected, setting)

    def fault(self, line: int, cause: str) -> InputError:
        """The error to raise for something wrong on a line of this file."""
        return InputError(f"{self.path}, line {line}: {cause}")

    def warn(self, line: int, text: str) -> None:
        """Log a warning about a line of this file."""
        _log.warning("%s, line %d: %s.", self.path, line, harmless(text))

    def lines(self, limit: int = RECORD_LIMIT) -> Iterator[str]:
        """The file's lines, with any line ending turned into a plain newline.

        A line of more than `limit` characters is refused without being read whole.
        """
        number = 0
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            while True:
                number += 1
                try:
                    line = file.readline(limit + 1)
                except UnicodeError:
                    raise self._wrong_encoding(number) from None
                if not line:
                    return
                if len(line) > limit:
                    raise self.fault(number, TOO_LARGE)
                if _UNDECODED.search(line):
                    raise self._wrong_encoding(number)
                # Files that were joined keep their byte order marks, and DOS ends one with ^Z.
                yield line.lstrip("\ufeff").rstrip("\x1a")

    def _wrong_encoding(self, line: int) -> InputError:
        name = self.encoding.upper().replace("_", "-")
        return self.fault(
            line,
            f"this is not {name} text; save the file as UTF-8, or name its encoding in "
            + self.setting,
        )
