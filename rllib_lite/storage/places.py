"""Where a run, a job or a sweep lies: a path, or an address in a bucket that acts like one."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rllib_lite.errors import InputError
from rllib_lite.storage.layout import CHAMPION, CHAMPIONS, HISTORY

if TYPE_CHECKING:
    from rllib_lite.storage.s3.bucket import Bucket


@dataclass(frozen=True, order=True)
class Address:
    """The part of `Path` that we use. It is no `PathLike`, so no local call takes it by mistake."""

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> Address:
        return Address(self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> Address:
        return Address(self.bucket, self.key.rpartition("/")[0])

    @property
    def store(self) -> Bucket:
        from rllib_lite.storage.s3.bucket import bucket_named

        return bucket_named(self.bucket)

    def absolute(self) -> Address:
        return self

    resolve = absolute

    def is_file(self) -> bool:
        return bool(self.key and self.store.head(self.key))

    def exists(self) -> bool:
        return bool(self.store.listing(self.key, most=1)) or self.is_file()

    def read_bytes(self) -> bytes:
        if not (found := self.store.get(self.key)):
            raise FileNotFoundError(2, "No such object", str(self))
        return found[0]

    def glob(self, pattern: str) -> Iterator[Address]:
        first, _, rest = pattern.partition("/")
        if not re.search(r"[*?[]", pattern):
            yield from [self / pattern] if (self / pattern).exists() else ()
            return
        is_plain = not re.search(r"[*?[]", first)
        for name in [first] if is_plain else fnmatch.filter(self.store.children(self.key), first):
            yield from (self / name).glob(rest) if rest else [self / name]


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
