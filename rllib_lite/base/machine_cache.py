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
    home = os.path.expanduser("~")  # noqa: PTH111 - pathlib's raises for a user without a home.
    usual = Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "rllib-lite")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).absolute()


def recall(topic: str, key: str) -> Any:
    """The JSON value that was remembered under `topic` and `key`, or None."""
    try:
        return json.loads(_path(topic, key).read_bytes())
    except (OSError, ValueError):
        return None


def remember(topic: str, key: str, value: object) -> None:
    """Keep a JSON value, if the cache can be written to."""
    path = _path(topic, key)
    draft = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)


def _path(topic: str, key: str) -> Path:
    return cache_root() / topic / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.json"
