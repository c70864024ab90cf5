"""An address in a bucket, `s3://BUCKET/KEY`, which acts like a path."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rllib_lite.storage.buckets.bucket import Bucket, bucket_named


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
