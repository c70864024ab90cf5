"""`Storage` in a folder of a local or mounted file system."""

import contextlib
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from rllib_lite.errors import DamagedFileError, DiskFullError, InputError, RunError
from rllib_lite.storage.base import Content, R, Storage, T
from rllib_lite.storage.layout import SCRATCH
from rllib_lite.storage.lock import file_lock, hold_lock, is_locked
from rllib_lite.storage.records import File


class LocalStorage:
    how_to_share = "put the run directory in a bucket, or where every node mounts it at that path"

    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Write, flush, rename."""
        target = self.root / name
        with self.draft(name) as temporary:
            self._make_folder(target.parent, flush=flush)
            file = filled(temporary, name, content)
            if flush:
                _flush(temporary)
            temporary.replace(target)
            if flush:
                _flush(target.parent)
            return file

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        temporary = self.root / SCRATCH / f"{secrets.token_hex(8)}.tmp"
        with explaining_writes(self.root / name):
            try:
                self._make_folder(temporary.parent)
                yield temporary
            finally:
                temporary.unlink(missing_ok=True)

    def copy(self, file: File, name: str) -> File:
        """A hard link, where the file system has them. Whoever reads it checks its digest."""
        with self.draft(name) as link:
            self._make_folder((self.root / name).parent)
            try:
                link.hardlink_to(self.root / file.path)
            except OSError:
                shutil.copyfile(self.fetch(file), link)
            link.replace(self.root / name)
        return file.model_copy(update={"path": name})

    def make_durable(self, files: Iterable[File]) -> None:
        """Flush `files` and the folders that lead to them. Scratch files are not worth it."""
        names = [Path(file.path) for file in files if not file.path.startswith(SCRATCH)]
        for name in (*names, *{folder for own in names for folder in own.parents}):
            # One that is gone is found out by whoever needs it.
            with explaining_writes(self.root / name), contextlib.suppress(FileNotFoundError):
                _flush(self.root / name)

    def point(self, name: str, target: str) -> None:
        """Make `name` a link to `target`, with no moment at which it leads nowhere."""
        with self.draft(name) as link:
            link.symlink_to(target)
            if not (self.root / name).is_symlink():  # A copy of the job may have followed it.
                self.remove(name)
            link.replace(self.root / name)
            _flush(self.root)

    def damage(self, file: File) -> str | None:
        path = self.root / file.path
        for is_last in (False, True):
            try:
                if digest_of(path) == file.digest:
                    return None
                found = "does not match its digest"
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTDIR):
                    raise
                found = "is missing"
            # NFS remembers what a name led to, or that it led nowhere, until its folder is opened.
            for folder in () if is_last else reversed(Path(file.path).parents):
                with contextlib.suppress(OSError):
                    os.scandir(self.root / folder).close()
        return f"{path} {found}"

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return map(function, items)

    def stats(self, folder: str) -> dict[str, tuple[int, float]]:
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for entry in os.scandir(self.root / folder):
                with contextlib.suppress(FileNotFoundError):
                    found[f"{folder}/{entry.name}"] = entry.stat().st_size, entry.stat().st_mtime
        return found

    def fetch(self, file: File) -> Path:
        if damage := self.damage(file):
            raise DamagedFileError(damage)
        return self.root / file.path

    def local_path(self, file: File) -> Path:
        return self.root / file.path

    def read(self, file: File) -> bytes:
        with contextlib.suppress(OSError):
            data = (self.root / file.path).read_bytes()
            if hashlib.sha256(data).hexdigest() == file.digest:
                return data
        return self.fetch(file).read_bytes()

    def names(self, folder: str = "") -> list[str]:
        path = self.root / folder
        try:
            return sorted(entry.name for entry in os.scandir(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def files(self, folder: str = "") -> Iterator[str]:
        try:
            with os.scandir(self.root / folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise InputError(f"cannot read {self.root / folder}: {error.strerror}") from None
        for entry in entries:
            name = f"{folder}/{entry.name}" if folder else entry.name
            if not entry.is_dir(follow_symlinks=False):
                yield name
            elif name != "lost+found":  # The root of a volume has it, and only root may read it.
                yield from self.files(name)

    def remove_if_empty(self, folder: str) -> None:
        for path, _, _ in os.walk(self.root / folder, topdown=False):
            with contextlib.suppress(OSError):
                Path(path).rmdir()

    def remove(self, *names: str) -> None:
        for path in (self.root / name for name in names):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif not path.name.startswith(".nfs"):  # NFS keeps a deleted file so, while it is open.
                path.unlink(missing_ok=True)

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        with (
            explaining_writes(self.root / name),
            (self.root / name).open("a+b", buffering=0) as file,
        ):
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\0\n" + line  # Spoil a torn line for good: readers have passed it over.
            try:
                while line:
                    line = line[file.write(line) :]
                if flush:
                    _sync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def lines(self, name: str) -> Iterator[bytes]:
        if (path := self.root / name).is_file():
            with path.open("rb") as file:
                yield from file

    def check_writable(self) -> None:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"cannot use {self.root}: {nearest} is no folder that can be written to; "
                "give another"
            )

    def may_undo_hold(self) -> bool:
        return not self.root.exists()

    def housekeep(
        self, work: Callable[[], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        work()

    def hold(self) -> AbstractContextManager[None]:
        return hold_lock(self.root)

    @contextlib.contextmanager
    def exclusively(self, lock: str) -> Iterator[Storage]:
        with explaining_writes(self.root / lock), file_lock(self.root / lock):
            yield self

    def is_held(self) -> bool:
        return is_locked(self.root)

    def is_lost(self) -> bool:
        return False

    def workspace(self) -> Path:
        return self.root

    def _make_folder(self, folder: Path, *, flush: bool = False) -> None:
        if not folder.is_dir():
            if folder == self.root:
                raise FileNotFoundError(errno.ENOENT, "the run directory is gone")
            self._make_folder(folder.parent, flush=flush)
            folder.mkdir(exist_ok=True)
            if flush:
                _flush(folder.parent)


def filled(path: Path, name: str, content: Content) -> File:
    """Write `content` to `path`, and describe it as the file `name`."""
    if isinstance(content, bytes):
        digest, size = hashlib.sha256(content).hexdigest(), path.write_bytes(content)
        return File(path=name, digest=digest, size=size)
    content(path)
    return File(path=name, digest=digest_of(path), size=path.stat().st_size)


@contextlib.contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(
                f"the disk is full: there is no room for {path}. Nothing is damaged. Make room, "
                "then run the same command to continue"
            ) from None
        raise RunError(f"cannot write {path}: {error.strerror or error}") from None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    """On macOS, `fsync` stops at the drive's cache. Some mounts there know nothing better."""
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)
