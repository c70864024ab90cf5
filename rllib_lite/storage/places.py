"""Where a run, a job or a sweep lies: a path, or an address in a bucket that acts like one."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path

from rllib_lite.errors import InputError
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.layout import CHAMPION, CHAMPIONS, HISTORY

Place = Path | Address
Location = str | os.PathLike[str] | Address
"""What users may give for one."""


def place(location: Location) -> Place:
    """`Path`, and with it Typer and Prefect, make s3:/BUCKET of s3://BUCKET."""
    if isinstance(location, Address):
        return location
    if not (found := re.fullmatch(r"(?s)(\w{2,}):/+(.*)", os.fspath(location))):
        return Path(location)
    bucket, *parts = re.split("/+", found[2].rstrip("/"))
    if "@" in found[2] and re.match(r"[^/@]*[:@]", found[2]):  # Not repeated: it may hold a secret.
        raise InputError("an address takes no credentials; put them into the AWS_* variables")
    if found[1].lower() != "s3":
        raise InputError(f"{location} looks like an address; give s3://BUCKET/PREFIX, or a folder")
    if not re.fullmatch(r"[\w.-]{3,}", bucket, re.ASCII) or any(
        part in (".", "..") or re.search(r"[\0-\x1f\\{}^%`\[\]\"<>~#|*?]", part) for part in parts
    ):
        raise InputError(
            f"{location} is no s3://BUCKET/PREFIX; use letters, digits, dots and dashes"
        )
    return Address(bucket, "/".join(parts))


def inside(own: Place, folder: Place) -> str | None:
    """The name of `own` in `folder`, if it lies there."""
    start = f"{folder}".removesuffix("/") + "/"
    return str(own).removeprefix(start) if str(own).startswith(start) else None


def modified(file: Place) -> float:
    if isinstance(file, Path):
        return file.stat().st_mtime
    return found.modified if (found := file.store.head(file.key)) else 0


def followed(run: Place) -> Place:
    """The run that a job's `champion` stands for, or else `run`. Only a disk has links."""
    if isinstance(run, Path) and run.is_symlink():
        return run.resolve()
    if run.name == CHAMPION:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            tick = json.loads((run.parent / HISTORY).read_bytes())["history"][-1]["champion"]
            return run.parent / f"{CHAMPIONS}/{tick:06}"
    return run
