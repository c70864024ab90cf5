"""`Storage` in an S3 bucket, with the same names as on a disk."""

import contextlib
import io
import itertools
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from rllib_lite.errors import DamagedFileError, LeaseLostError, RunError
from rllib_lite.storage.base import Content, R, Storage, T
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.layout import JOURNAL, OURS, SCRATCH
from rllib_lite.storage.local import filled
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.records import File
from rllib_lite.storage.s3.cache import Cache
from rllib_lite.storage.s3.lease import Claim, Lease, is_leased, refuse_without_conditional_writes
from rllib_lite.storage.s3.mirror import Mirror
from rllib_lite.storage.s3.tail import Tail

LARGEST_SWAP = 2**26
"""A conditional write is one request, from memory. A larger file goes in parts."""
_LARGEST_COPY, _AT_ONCE = 2**32, 16
_UPLOAD_SECONDS = 120
"""How much later than our clock an object may be dated, and still count as untouched."""


class S3Storage:
    how_to_share = "give every node the AWS_* variables and the extra s3"

    def __init__(self, root: Address, claim: Claim | None = None, is_known: bool = False) -> None:
        self.root, self._bucket, self._claim, self._cache = root, root.store, claim, Cache()
        self._bucket.is_known |= is_known
        self._copier, self._copies = ThreadPoolExecutor(1, "copy"), dict[str, Future[None]]()
        self._lease: Lease | None = None
        self._tail: Tail | None = None
        self._mirror: Mirror | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return S3Storage, (self.root, self._claim, self._bucket.is_known)

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        if self._mirror:
            self._mirror.drop(name)
        with self._cache.draft() as draft:
            file = filled(draft, name, content)
            if file.size > LARGEST_SWAP:
                self._bucket.put(self._key(name), draft, file.digest, self._check)
            else:
                self._upload(name, draft.read_bytes())
            self._cache.keep(draft, file)
        return file

    def _upload(self, name: str, content: bytes, *, is_new: bool = True) -> None:
        """Only the holder of the lease replaces an object, and only the version that it saw."""
        key = self._key(name)
        if self._lease and self._lease.is_lost:
            raise self._lease.claim.lost()
        if is_new and self._bucket.swap(key, content, None):
            return
        for _ in range(100):
            found = self._bucket.head(key)
            self._check()
            if self._bucket.swap(key, content, found.etag if found else None):
                return
        raise RunError(f"cannot write {self.root / name}: others keep writing it")

    def draft(self, name: str) -> AbstractContextManager[Path]:
        return self._cache.draft()

    def copy(self, file: File, name: str) -> File:
        """It is made while the next stage works, which reads the original if it comes first."""
        self._copies[name] = self._copier.submit(self._copy, file, name)
        return file.model_copy(update={"path": name, "original": file.path})

    def _copy(self, file: File, name: str) -> None:
        if not LARGEST_SWAP < file.size < _LARGEST_COPY:
            self.write(name, partial(shutil.copyfile, self.fetch(file)))
        elif not self._bucket.copy(self._key(file.path), self._key(name), file.size, self._check):
            raise DamagedFileError(f"{self.root / file.path} is missing")

    def make_durable(self, files: Iterable[File]) -> None:
        """An object is durable once it is written."""
        for file in files:
            if copying := self._copies.pop(file.path, None):
                copying.result()

    def fetch(self, file: File) -> Path:
        if path := self._cache.find(file):
            return path
        if file.original:
            with contextlib.suppress(DamagedFileError):
                return self._download(file.model_copy(update={"path": file.original}))
        return self._download(file)

    def _download(self, file: File) -> Path:
        with self._cache.draft() as draft:
            digest = self._bucket.download(self._key(file.path), draft, file.size)
            if digest != file.digest:
                how = "does not match its digest" if digest else "is missing"
                raise DamagedFileError(f"{self.root / file.path} {how}")
            return self._cache.keep(draft, file)

    def local_path(self, file: File) -> Path:
        return self.fetch(file)

    def read(self, file: File) -> bytes:
        return self.fetch(file).read_bytes()

    def damage(self, file: File) -> str | None:
        """In the bucket, whatever the cache has. What another tool has written is downloaded."""
        try:
            self.make_durable([file])
            found = self._bucket.head(self._key(file.path))
            if not (found and (found.size, found.digest) == (file.size, file.digest)):
                self._download(file)
        except DamagedFileError as error:
            return str(error)
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            begun = (pool.submit(function, item) for item in items)
            ahead = deque(itertools.islice(begun, _AT_ONCE))
            while ahead:
                ahead.extend(itertools.islice(begun, 1))
                yield ahead.popleft().result()

    def stats(self, folder: str) -> dict[str, tuple[int, float]]:
        found = self._bucket.listing(self._key(folder)).items()
        return {f"{folder}/{n}": (own.size, own.modified - _UPLOAD_SECONDS) for n, own in found}

    def names(self, folder: str = "") -> list[str]:
        if not folder:
            return self._bucket.children(self.root.key)
        # Not by its children, since some stores go on listing a folder that has been emptied.
        return sorted({name.partition("/")[0] for name in self._bucket.listing(self._key(folder))})

    def files(self, folder: str = "") -> Iterator[str]:
        for name in sorted(self._bucket.listing(self._key(folder))):
            yield f"{folder}/{name}" if folder else name

    def remove_if_empty(self, folder: str) -> None:
        """A bucket has no folders."""

    def remove(self, *names: str) -> None:
        keys = [self._key(name) for name in names]
        folders = [key for key in keys if not Path(key).suffix or key == self.root.key]
        listings = zip(folders, self.each(self._bucket.listing, folders), strict=True)
        inside = [f"{folder}/{name}" for folder, found in listings for name in found]
        # The lease last, since each request asks for it.
        every = sorted([*inside, *keys], key=lambda key: key == self._key(LOCK))
        self._bucket.delete(every, self._check)

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        assert self._tail and self._mirror, "only the owner appends"
        if name == JOURNAL:
            return self._tail.append(line, flush=flush or not line)
        with self._mirror.path(name).open("ab") as file:
            file.write(line)

    def lines(self, name: str) -> Iterator[bytes]:
        if self._tail and name == JOURNAL:
            with contextlib.suppress(LeaseLostError):
                self._tail.settle()
        elif self._mirror and (path := self._mirror.folder / name).is_file():
            return iter(io.BytesIO(path.read_bytes()))
        return iter(io.BytesIO(self._content(name) or b""))

    def workspace(self) -> Path:
        assert self._mirror
        for name in (name for name in self.names() if name not in OURS):
            for inner in self._bucket.listing(self._key(name)) or [""]:
                self._mirror.path(f"{name}/{inner}".removesuffix("/"))
        return self._mirror.folder

    def check_writable(self) -> None:
        """A bucket's rights show only at the first write, which is that of the lease."""

    def may_undo_hold(self) -> bool:
        return False  # A deletion could reach the run of an owner who has taken over.

    def housekeep(
        self, work: Callable[[], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        defer(work)  # It takes a dozen requests.

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        probe = self._key(f"{SCRATCH}/probe-{secrets.token_hex(8)}.tmp")
        refuse_without_conditional_writes(self._bucket, probe)
        with contextlib.ExitStack() as stack:
            lease = stack.enter_context(self._leasing(LOCK, waits=False))
            stack.callback(vars(self).update, _tail=None, _mirror=None)
            self._tail = Tail(self.root, lease.claim.token, self._check)
            stack.callback(self._tail.close)
            if self._bucket.head(self._key(JOURNAL)):
                self._tail.append(b"", flush=True)  # Shuts out whoever had it before.
            upload = partial(self._upload, is_new=False)
            self._mirror = Mirror(lease.home / self.root.name, self._content, upload)
            with self._mirror.kept_up():
                yield

    @contextlib.contextmanager
    def exclusively(self, lock: str) -> Iterator[Storage]:
        with (turn := S3Storage(self.root))._leasing(lock, waits=True):
            if self._lease:
                self._check()
            yield turn

    @contextlib.contextmanager
    def _leasing(self, lock: str, *, waits: bool) -> Iterator[Lease]:
        with (lease := Lease(self._bucket, self._key(lock))).held(waits=waits):
            self._lease, self._claim = lease, lease.claim
            try:
                yield lease
            finally:
                self._lease, self._claim = None, None

    def is_held(self) -> bool:
        return is_leased(self._bucket, self._key(LOCK))

    def is_lost(self) -> bool:
        try:
            self._check()
        except LeaseLostError:
            return True
        return False

    def point(self, name: str, target: str) -> None:
        """A store has no links. `followed` reads the job's history."""

    def _check(self) -> None:
        if self._claim:
            self._claim.check()

    def _content(self, name: str) -> bytes | None:
        return found[0] if (found := self._bucket.get(self._key(name))) else None

    def _key(self, name: str) -> str:
        return (self.root / name).key
