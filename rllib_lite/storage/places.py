"""Where a run, a job or a sweep lies: a local path, or an address in a bucket that acts like one.

`place` parses what the user gave. The other functions work on either kind.
"""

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
"""What a user may give for a `Place`."""
RUNS_VARIABLE = "RLLIB_LITE_RUNS_DIR"
_BUCKET_NAME = re.compile(r"[\w.-]{3,}", re.ASCII)
_UNSAFE_IN_KEY = re.compile(r"[\0-\x1f\\{}^%`\[\]\"<>~#|*?]")


def place(location: Location) -> Place:
    """Parse `location` as an s3:// address, or else as a local path.

    s3:/BUCKET is accepted too, since `Path`, and with it Typer and Prefect, drop the second slash.
    """
    if isinstance(location, Address):
        return location
    url = re.fullmatch(r"(?s)(\w{2,}):/+(.*)", os.fspath(location))
    if not url:
        return Path(location)
    scheme, path = url.groups()
    if "@" in path and re.match(r"[^/@]*[:@]", path):
        # The message does not repeat the address, which may hold a secret.
        raise InputError("an address takes no credentials; put them into the AWS_* variables")
    if scheme.lower() != "s3":
        raise InputError(f"{location} looks like an address; give s3://BUCKET/PREFIX, or a folder")
    bucket, *parts = re.split("/+", path.rstrip("/"))
    has_unsafe_part = any(part in (".", "..") or _UNSAFE_IN_KEY.search(part) for part in parts)
    if not _BUCKET_NAME.fullmatch(bucket) or has_unsafe_part:
        raise InputError(
            f"{location} is no s3://BUCKET/PREFIX; use letters, digits, dots and dashes"
        )
    return Address(bucket, "/".join(parts))


def is_in_bucket(location: Location) -> bool:
    """Whether `location` is an s3:// address, and not a local path."""
    return isinstance(place(location), Address)


def inside(path: Place, folder: Place) -> str | None:
    """The name of `path` relative to `folder`, or None if it does not lie there."""
    prefix = str(folder).removesuffix("/") + "/"
    if not str(path).startswith(prefix):
        return None
    return str(path).removeprefix(prefix)


def modified(file: Place) -> float:
    """When `file` was last changed, as Unix time. For a missing object in a bucket it is 0."""
    if isinstance(file, Path):
        return file.stat().st_mtime
    meta = file.store.head(file.key)
    return meta.modified if meta else 0


def followed(run: Place) -> Place:
    """The run that a retraining job's `champion` stands for, or else `run` itself.

    On a disk `champion` is a link. A bucket has no links, so the job's history is read.
    """
    if isinstance(run, Path) and run.is_symlink():
        return run.resolve()
    if run.name == CHAMPION:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            job_history = json.loads((run.parent / HISTORY).read_bytes())
            tick = job_history["history"][-1]["champion"]
            return run.parent / f"{CHAMPIONS}/{tick:06}"
    return run


def runs_folder() -> Place:
    """Return the folder that holds runs by default: `$RLLIB_LITE_RUNS_DIR`, or else ./runs."""
    return place(os.environ.get(RUNS_VARIABLE) or "runs")


def name_in_runs_folder(run: Place) -> str:
    """The path of `run` inside the runs folder, or its full path if it lies elsewhere."""
    return inside(run.absolute(), runs_folder().absolute()) or str(run.absolute())
