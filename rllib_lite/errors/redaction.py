"""Keeping the values of secrets out of every text that this process stores or shows.

Whoever reads a secret passes its value to `hide`. From then on `redacted` replaces it.
"""

import json
import re
import urllib.parse
import warnings
from typing import Any

MASK = "***"
URL_PASSWORD = re.compile(
    r"(?<=://)(?P<user>[^/\s:@[]*:)(?!\$\{|\d+[/?#,])(?P<password>[^\s]{1,256}?)(?=@[^@/\s]*(?:[/\s]|$))"
)
"""Matches `user:password` in an address such as postgres://user:password@host/db."""
_SHORT_SECRET_LENGTH = 8
"""A shorter secret is replaced only as a whole word, or it would garble other words."""

_patterns: dict[str, re.Pattern[str]] = {}
"""For each spelling of each hidden value, the pattern that finds it."""


def hide(value: str) -> None:
    """Have `redacted` replace `value`, also where a message has quoted or escaped it."""
    if value and not _patterns:  # This is the first secret.
        _redact_python_warnings()
    spellings = {
        value,
        value.strip(),
        repr(value)[1:-1],
        json.dumps(value)[1:-1],
        urllib.parse.quote(value, errors="replace"),
        urllib.parse.quote_plus(value, errors="replace"),
    }
    for spelling in spellings:
        if not spelling or spelling in _patterns:
            continue
        pattern = re.escape(spelling)
        if len(spelling) < _SHORT_SECRET_LENGTH:
            # No letter or digit may come directly before or after it.
            pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
        _patterns[spelling] = re.compile(pattern)


def redacted(text: str) -> str:
    """`text` with a mask in place of every hidden value, and of the password in any address."""
    return URL_PASSWORD.sub(rf"\g<user>{MASK}", without_secrets(text))


def without_secrets(text: str) -> str:
    """`text` with a mask in place of every hidden value."""
    # The longest first, since one secret may be part of another.
    for spelling in sorted(_patterns, key=len, reverse=True):
        if spelling in text:
            text = _patterns[spelling].sub(MASK, text)
    return text


def _redact_python_warnings() -> None:
    """Mask secrets in Python's warnings too, which the user's code prints without passing us."""
    format_warning = warnings.formatwarning

    def format_redacted(*args: Any, **kwargs: Any) -> str:
        return redacted(format_warning(*args, **kwargs))

    warnings.formatwarning = format_redacted
