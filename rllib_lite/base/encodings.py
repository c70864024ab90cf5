"""Which encoding a person's editor or spreadsheet saved a file in."""

import codecs
from pathlib import Path

import charset_normalizer

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_SAMPLE_BYTES = 1 << 20


def encoding_of(path: Path) -> str | None:
    """By the file's first megabyte. None if that is no text in one of the usual encodings."""
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    end = len(sample)
    while len(sample) == _SAMPLE_BYTES and end > 4 and sample[end - 1] > 127:
        end -= 4  # Do not cut a character in two.
    sample = sample[:end]
    # Given all of these at once, the library takes some short UTF-8 files for UTF-16 or 1252.
    is_utf_8 = sample.decode(errors="ignore").encode() == sample
    choices = _WIDE if 0 in sample else ["utf_8"] if is_utf_8 else ["cp1252"]
    best = charset_normalizer.from_bytes(sample, cp_isolation=choices).best()
    return None if best is None else best.encoding


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            "give an encoding that Python knows, such as utf-8, cp1251 or shift_jis"
        ) from None
    return codecs.lookup(name).name
