"""An address in a bucket, `s3://BUCKET/KEY`, which acts like a path.

So jobs and reports can treat a run in a bucket like one on a disk. `places.place` parses one.
"""

from __future__ import annotations

import errno
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rllib_lite.storage.buckets.bucket import Bucket, bucket_named

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, order=True)
class Address:
    """An object or a folder in a bucket, with those methods of `Path` that we use.

    It is no `PathLike`, so no call for local files takes it by mistake.
    """

    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> Address:
        return Address(self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        """The last part of the key, or at the bucket's root the bucket's name."""
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> Address:
        """The folder that holds this address."""
        return Address(self.bucket, self.key.rpartition("/")[0])

    @property
    def store(self) -> Bucket:
        """The `Bucket` that makes the requests."""
        return bucket_named(self.bucket)

    def absolute(self) -> Address:
        """This same address, since every address is absolute."""
        return self

    resolve = absolute

    def is_file(self) -> bool:
        """Whether an object has exactly this key."""
        return bool(self.key and self.store.head(self.key))

    def exists(self) -> bool:
        """Whether this is an object, or a folder with an object in it."""
        return bool(self.store.listing(self.key, most=1)) or self.is_file()

    def read_bytes(self) -> bytes:
        """The object's content. Raises `FileNotFoundError` if there is none."""
        stored = self.store.get(self.key)
        if not stored:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        content, _ = stored
        return content

    def glob(self, pattern: str) -> Iterator[Address]:
        """The addresses below this one that match `pattern`, which cannot use `**`."""
        if not _WILDCARD.search(pattern):
            if (self / pattern).exists():
                yield self / pattern
            return
        first_part, _, rest = pattern.partition("/")
        if _WILDCARD.search(first_part):
            names = fnmatch.filter(self.store.children(self.key), first_part)
        else:
            names = [first_part]
        for name in names:
            if rest:
                yield from (self / name).glob(rest)
            else:
                yield self / name
