"""What the readers of text formats share: lines of bounded length, and records."""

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

NumberedRow = tuple[int, dict[str, Any]]
"""The line on which a problem starts, and its values."""


def is_id(name: str) -> bool:
    return name.strip().lower() == "id"


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    setting: str
    """What names the encoding, for messages."""

    @classmethod
    def at(cls, path: Path, encoding: str | None, setting: str) -> "TextFile":
        if not (found := encoding or encoding_of(path)):
            raise InputError(
                f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8 text, or "
                f"name its encoding in {setting}, such as cp1251"
            )
        if not encoding and found == "cp1252":  # Any other code page may pass for this one.
            _log.warning("%s is read as Windows-1252. If it is not, set %s.", path, setting)
        return cls(path, found, setting)

    def fault(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def warn(self, line: int, text: str) -> None:
        _log.warning("%s, line %d: %s.", self.path, line, harmless(text))

    def lines(self, limit: int = RECORD_LIMIT) -> Iterator[str]:
        """Each ends in a plain newline if in any. One that is longer than `limit` is never held."""
        number = 0
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            try:
                while line := file.readline(limit + 1):
                    number += 1
                    if len(line) > limit:
                        raise self.fault(number, TOO_LARGE)
                    if _UNDECODED.search(line):
                        break
                    # Files that were joined keep their byte order marks, and DOS ends one with ^Z.
                    yield line.lstrip("\ufeff").rstrip("\x1a")
                else:
                    return
            except UnicodeError:
                number += 1
        name = self.encoding.upper().replace("_", "-")
        raise self.fault(
            number,
            f"this is not {name} text; save the file as UTF-8, or name its encoding in "
            + self.setting,
        )
