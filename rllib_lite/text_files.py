"""Telling which encoding a person's editor or spreadsheet saved a file in."""

import codecs
import re
from pathlib import Path

from rllib_lite.errors import InputError

_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def encoding_of(path: Path) -> str:
    """By its byte order mark or else by its first bytes beyond ASCII: UTF-8 or Windows-1252."""
    with path.open("rb") as file:
        block = file.read(_BLOCK)
        for mark, encoding in _MARKS.items():
            if block.startswith(mark):
                return encoding
        if len(block) >= 4 and 0 in (zeros := [any(block[at:4:2]) for at in (0, 1)]) and any(zeros):
            return "utf-16-le" if zeros[0] else "utf-16-be"
        if b"\0" in block[:1024]:
            raise InputError(
                f"{path} is not text; save it as UTF-8 text, not in a program's own format"
            )
        while block and block.isascii():
            block = file.read(_BLOCK)
        rest = file.readline(_BLOCK)
    # Windows-1252 text is seldom valid UTF-8 by chance. A tie is a UTF-8 file with a bad line.
    text = (block + rest).decode(errors="surrogateescape")
    beyond_ascii = re.findall("[^\0-\x7f]", text)
    invalid = sum("\udc80" <= letter <= "\udcff" for letter in beyond_ascii)
    return "cp1252" if 2 * invalid > len(beyond_ascii) else "utf-8"
