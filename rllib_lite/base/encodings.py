"""Which encoding a person's editor or spreadsheet saved a text file in.

The readers of configs and of tables ask here before they decode a file.
"""

import codecs
import contextlib
from pathlib import Path

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""UTF-16 and UTF-32 need a byte-order mark. With `utf_16_le` or `utf_16_be` in this list, the
library takes some short UTF-8 files for those."""
_SAMPLE_BYTES = 1 << 20


def encoding_of(path: Path) -> str | None:
    """The encoding of a file, judged by its first megabyte. None if it is none of the usual."""
    sample = _sample(path)
    # Valid UTF-8 needs no guess. The library would take "cost £5" in UTF-8 for Windows-1252.
    with contextlib.suppress(UnicodeDecodeError):
        sample.decode()
        return "utf_8"
    best = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
    return None if best is None else best.encoding


def _sample(path: Path) -> bytes:
    """The start of a file, never cut inside a character, which would make it invalid text."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) < _SAMPLE_BYTES:
        return sample
    # In all of our encodings, two ASCII bytes just before a multiple of four end a character.
    # A line's end would not do: a JSON file may have none, and in UTF-16 it has two bytes.
    end = _SAMPLE_BYTES
    while end > 0 and not sample[end - 2 : end].isascii():
        end -= 4
    return sample[:end]


def known_encoding(name: str) -> str:
    """Python's own name for a text encoding. Raises ValueError if Python does not know it."""
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            "give an encoding that Python knows, such as utf-8, cp1251 or shift_jis"
        ) from None
    return codecs.lookup(name).name
