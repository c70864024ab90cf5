"""What this machine keeps between runs to save work. Any of it may be deleted at any time."""

import contextlib
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

CACHE_VARIABLE = "RLLIB_LITE_CACHE_DIR"


def cache_root() -> Path:
    """The cache's folder: $RLLIB_LITE_CACHE_DIR, or else rllib-lite in the user's cache folder."""
    home = os.path.expanduser("~")  # noqa: PTH111 - pathlib's raises for a user without a home.
    default = Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "rllib-lite")
    return Path(os.environ.get(CACHE_VARIABLE) or default).absolute()


def recall(topic: str, key: str) -> Any:
    """The JSON value that was remembered under `topic` and `key`, or None."""
    try:
        return json.loads(_path(topic, key).read_bytes())
    except (OSError, ValueError):
        return None


def remember(topic: str, key: str, value: object) -> None:
    """Store a JSON value under `topic` and `key`. Does nothing if the cache cannot be written."""
    path = _path(topic, key)
    draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)


def _path(topic: str, key: str) -> Path:
    key_digest = hashlib.sha256(os.fsencode(key)).hexdigest()
    return cache_root() / topic / f"{key_digest[:32]}.json"
