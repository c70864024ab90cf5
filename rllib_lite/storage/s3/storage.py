"""`Storage` for a run directory in an S3 bucket, with the same file names as on a disk.

Files pass through this machine's cache on their way in and out. The owner holds a lease in place of
a file lock, and an object is replaced or deleted only after a check of that lease.
"""

import contextlib
import io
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
from rllib_lite.storage.local import write_content
from rllib_lite.storage.lock import LOCK
from rllib_lite.storage.records import File
from rllib_lite.storage.s3.cache import Cache
from rllib_lite.storage.s3.lease import Claim, Lease, is_leased, refuse_without_conditional_writes
from rllib_lite.storage.s3.mirror import Mirror
from rllib_lite.storage.s3.tail import Tail

LARGEST_SWAP = 2**26
"""A conditional write is one request, from memory. A larger file goes in parts."""
_LARGEST_COPY = 2**32
"""Below this size the store can copy an object by itself. S3's limit for that is 5 GB."""
_CONCURRENT_CALLS = 16
_MOST_CONFLICTS = 100
"""How often a conditional write may find another version before it is given up."""
_UPLOAD_SECONDS = 120
"""How much later than our clock an object may be dated, and still count as untouched."""


class S3Storage:
    """A run directory in a bucket. `Storage` in storage/base.py says what each method promises.

    Args:
        root: The run directory's address.
        claim: The lease to write under, which a worker gets from the owner.
        is_known: Whether the bucket has already answered the process that this copy came from.
    """

    how_to_share = "give every node the AWS_* variables and the extra s3"

    def __init__(self, root: Address, claim: Claim | None = None, is_known: bool = False) -> None:
        self.root = root
        self._bucket = root.store
        self._claim = claim
        self._cache = Cache()
        self._bucket.is_known |= is_known
        self._copier = ThreadPoolExecutor(1, "copy")
        self._pending_copies: dict[str, Future[None]] = {}
        # Only the process that holds the lease has these three.
        self._lease: Lease | None = None
        self._tail: Tail | None = None
        self._mirror: Mirror | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only what a worker needs, which leaves out the lease and the threads."""
        return S3Storage, (self.root, self._claim, self._bucket.is_known)

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Upload `content` as `name`, and cache it. It is durable whatever `flush` says."""
        if self._mirror:
            self._mirror.drop(name)
        with self._cache.draft() as draft:
            file = write_content(draft, name, content)
            if file.size > LARGEST_SWAP:
                self._bucket.put(self._key(name), draft, file.digest, self._check_lease)
            else:
                self._upload(name, draft.read_bytes())
            self._cache.keep(draft, file)
        return file

    def _upload(self, name: str, content: bytes, *, is_new: bool = True) -> None:
        """Write an object in one request. Without `is_new`, it is expected to exist already.

        Only the holder of the lease replaces an object, and only the version that it saw.
        """
        key = self._key(name)
        if self._lease and self._lease.is_lost:
            raise self._lease.claim.lost()
        if is_new and self._bucket.swap(key, content, None):
            return
        for _ in range(_MOST_CONFLICTS):
            meta = self._bucket.head(key)
            self._check_lease()  # After the read, so that a new owner's write makes the ETag stale.
            if self._bucket.swap(key, content, meta.etag if meta else None):
                return
        raise RunError(f"cannot write {self.root / name}: others keep writing it")

    def draft(self, name: str) -> AbstractContextManager[Path]:
        """A temporary path in this machine's cache."""
        return self._cache.draft()

    def copy(self, file: File, name: str) -> File:
        """Copy in a thread while the next stage works, which reads the original until then."""
        self._pending_copies[name] = self._copier.submit(self._copy, file, name)
        return file.model_copy(update={"path": name, "original": file.path})

    def _copy(self, file: File, name: str) -> None:
        if not LARGEST_SWAP < file.size < _LARGEST_COPY:
            self.write(name, partial(shutil.copyfile, self.fetch(file)))
            return
        is_copied = self._bucket.copy(
            self._key(file.path), self._key(name), file.size, self._check_lease
        )
        if not is_copied:
            raise DamagedFileError(f"{self.root / file.path} is missing")

    def make_durable(self, files: Iterable[File]) -> None:
        """Wait for any copies to `files`. An object is durable once it is written."""
        for file in files:
            pending_copy = self._pending_copies.pop(file.path, None)
            if pending_copy:
                pending_copy.result()

    def fetch(self, file: File) -> Path:
        """The path of `file` in the cache, after downloading it if need be."""
        path = self._cache.find(file)
        if path:
            return path
        if file.original:
            with contextlib.suppress(DamagedFileError):
                return self._download(file.model_copy(update={"path": file.original}))
        return self._download(file)

    def _download(self, file: File) -> Path:
        with self._cache.draft() as draft:
            digest = self._bucket.download(self._key(file.path), draft, file.size)
            if digest != file.digest:
                damage = "does not match its digest" if digest else "is missing"
                raise DamagedFileError(f"{self.root / file.path} {damage}")
            return self._cache.keep(draft, file)

    def local_path(self, file: File) -> Path:
        """The path that `fetch` gives, since a cached copy is always checked."""
        return self.fetch(file)

    def read(self, file: File) -> bytes:
        """The checked contents of `file`, by way of the cache."""
        return self.fetch(file).read_bytes()

    def damage(self, file: File) -> str | None:
        """What is wrong with `file` in the bucket, whatever the cache has.

        An object that another tool has written has no digest in its metadata, and is downloaded.
        """
        try:
            self.make_durable([file])
            meta = self._bucket.head(self._key(file.path))
            if meta is None or meta.size != file.size or meta.digest != file.digest:
                self._download(file)
        except DamagedFileError as error:
            return str(error)
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Call `function` in a thread pool, a bounded way ahead. Results come in order."""
        with ThreadPoolExecutor(_CONCURRENT_CALLS) as pool:
            under_way: deque[Future[R]] = deque()
            for item in items:
                under_way.append(pool.submit(function, item))
                if len(under_way) > _CONCURRENT_CALLS:
                    yield under_way.popleft().result()
            while under_way:
                yield under_way.popleft().result()

    def stats(self, folder: str) -> dict[str, tuple[int, float]]:
        """The size and the time of each object in `folder`, from one listing."""
        listing = self._bucket.listing(self._key(folder))
        return {
            f"{folder}/{name}": (meta.size, meta.modified - _UPLOAD_SECONDS)
            for name, meta in listing.items()
        }

    def names(self, folder: str = "") -> list[str]:
        """The sorted names of the objects and folders directly inside `folder`."""
        if not folder:
            return self._bucket.children(self.root.key)
        # Not by its children, since some stores go on listing a folder that has been emptied.
        return sorted({name.partition("/")[0] for name in self._bucket.listing(self._key(folder))})

    def files(self, folder: str = "") -> Iterator[str]:
        """The sorted names of all objects in `folder`, at any depth."""
        for name in sorted(self._bucket.listing(self._key(folder))):
            yield f"{folder}/{name}" if folder else name

    def remove_if_empty(self, folder: str) -> None:
        """Do nothing, since a bucket has no folders."""

    def remove(self, *names: str) -> None:
        """Delete objects, and for a folder's name all objects inside it."""
        keys = [self._key(name) for name in names]
        # Only a name without a suffix is taken for a folder, which spares a listing for each file.
        folders = [key for key in keys if not Path(key).suffix or key == self.root.key]
        listings = self.each(self._bucket.listing, folders)
        keys_to_delete = []
        for folder, listing in zip(folders, listings, strict=True):
            keys_to_delete += [f"{folder}/{name}" for name in listing]
        keys_to_delete += keys
        # The lease goes last, since each request checks it.
        lease_key = self._key(LOCK)
        keys_to_delete.sort(key=lambda key: key == lease_key)
        self._bucket.delete(keys_to_delete, self._check_lease)

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        """Append to the journal's tail, or for any other file to its local mirror."""
        assert self._tail and self._mirror, "only the owner appends"
        if name == JOURNAL:
            self._tail.append(line, flush=flush or not line)
            return
        with self._mirror.path(name).open("ab") as file:
            file.write(line)

    def lines(self, name: str) -> Iterator[bytes]:
        """The lines of `name`. The owner also sees those that it has just appended."""
        if self._tail and name == JOURNAL:
            with contextlib.suppress(LeaseLostError):
                self._tail.settle()
        elif self._mirror:
            path = self._mirror.folder / name
            if path.is_file():
                return iter(io.BytesIO(path.read_bytes()))
        return iter(io.BytesIO(self._content(name) or b""))

    def workspace(self) -> Path:
        """The mirror's folder, after downloading the files that loggers have left in the run."""
        assert self._mirror
        for name in self.names():
            if name in OURS:
                continue
            listing = self._bucket.listing(self._key(name))
            if not listing:  # The name is that of a file.
                self._mirror.path(name)
            for inner_name in listing:
                self._mirror.path(f"{name}/{inner_name}".removesuffix("/"))
        return self._mirror.folder

    def check_writable(self) -> None:
        """Do nothing: a bucket's rights show only at the first write, which `hold` makes."""

    def may_undo_hold(self) -> bool:
        """Never, since a deletion could reach the run of an owner who has taken over."""
        return False

    def housekeep(
        self, work: Callable[[], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        """Always defer `work`, since it takes a dozen requests."""
        defer(work)

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Test the store's conditional writes, take the lease, and open the journal's tail."""
        probe = self._key(f"{SCRATCH}/probe-{secrets.token_hex(8)}.tmp")
        refuse_without_conditional_writes(self._bucket, probe)
        with contextlib.ExitStack() as stack:
            lease = stack.enter_context(self._leasing(LOCK, waits=False))
            stack.callback(self._forget_writers)
            self._tail = Tail(self.root, lease.claim.token, self._check_lease)
            stack.callback(self._tail.close)
            if self._bucket.head(self._key(JOURNAL)):
                self._tail.append(b"", flush=True)  # Shuts out whoever had it before.
            upload = partial(self._upload, is_new=False)
            self._mirror = Mirror(lease.home / self.root.name, self._content, upload)
            with self._mirror.kept_up():
                yield

    def _forget_writers(self) -> None:
        self._tail = None
        self._mirror = None

    @contextlib.contextmanager
    def exclusively(self, lock: str) -> Iterator[Storage]:
        """Wait for the lease `lock`, and give a second storage that writes under it."""
        turn = S3Storage(self.root)
        with turn._leasing(lock, waits=True):
            if self._lease:
                self._check_lease()
            yield turn

    @contextlib.contextmanager
    def _leasing(self, lock: str, *, waits: bool) -> Iterator[Lease]:
        """Hold the lease `lock`, and make this storage write under it meanwhile."""
        lease = Lease(self._bucket, self._key(lock))
        with lease.held(waits=waits):
            self._lease = lease
            self._claim = lease.claim
            try:
                yield lease
            finally:
                self._lease = None
                self._claim = None

    def is_held(self) -> bool:
        """Whether a process that seems to be alive has the run's lease."""
        return is_leased(self._bucket, self._key(LOCK))

    def is_lost(self) -> bool:
        """Whether the lease that this storage writes under has been taken over."""
        try:
            self._check_lease()
        except LeaseLostError:
            return True
        return False

    def point(self, name: str, target: str) -> None:
        """Do nothing: a bucket has no links, and `places.followed` reads the job's history."""

    def _check_lease(self) -> None:
        if self._claim:
            self._claim.check()

    def _content(self, name: str) -> bytes | None:
        stored = self._bucket.get(self._key(name))
        if stored is None:
            return None
        content, _ = stored
        return content

    def _key(self, name: str) -> str:
        return (self.root / name).key
