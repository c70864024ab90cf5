"""`Storage` for a run directory on a local or mounted file system, NFS included.

A file is written under a temporary name and then renamed, so a kill never leaves half of one. The
order of the writes, flushes and renames here is what lets a run survive a power cut.
"""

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
    """A run directory on a disk. `Storage` in storage/base.py says what each method promises."""

    how_to_share = "put the run directory in a bucket, or where every node mounts it at that path"

    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Write a temporary file and rename it. `flush` flushes it before, and its folder after."""
        target = self.root / name
        with self.draft(name) as temporary:
            self._make_folder(target.parent, flush=flush)
            file = write_content(temporary, name, content)
            if flush:
                _flush(temporary)
            temporary.replace(target)
            if flush:
                _flush(target.parent)
            return file

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A temporary path in the run's scratch folder, from which a rename to `name` is atomic."""
        temporary = self.root / SCRATCH / f"{secrets.token_hex(8)}.tmp"
        with explaining_writes(self.root / name):
            try:
                self._make_folder(temporary.parent)
                yield temporary
            finally:
                temporary.unlink(missing_ok=True)

    def copy(self, file: File, name: str) -> File:
        """Make a hard link if the file system can, or else a copy. Readers check the digest."""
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
        folders = {folder for name in names for folder in name.parents}
        for name in [*names, *folders]:
            # A file that is gone is found out by whoever needs it.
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
        """What is wrong with `file`, if anything. A file that seems damaged is read twice."""
        if self._mismatch(file) is None:
            return None
        # NFS remembers what a name led to, or that it led nowhere, until its folder is opened.
        for folder in reversed(Path(file.path).parents):
            with contextlib.suppress(OSError):
                os.scandir(self.root / folder).close()
        return self._mismatch(file)

    def _mismatch(self, file: File) -> str | None:
        """Read `file` once, and say how it differs from its record, if it does."""
        path = self.root / file.path
        try:
            digest = digest_of(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTDIR):
                raise
            return f"{path} is missing"
        if digest != file.digest:
            return f"{path} does not match its digest"
        return None

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Call `function` on one item after another, as the results are asked for."""
        return map(function, items)

    def stats(self, folder: str) -> dict[str, tuple[int, float]]:
        """The size and the modification time of each file directly inside `folder`."""
        stats = {}
        with contextlib.suppress(FileNotFoundError):
            for entry in os.scandir(self.root / folder):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    stats[f"{folder}/{entry.name}"] = (status.st_size, status.st_mtime)
        return stats

    def fetch(self, file: File) -> Path:
        """The path of `file`, after checking its digest."""
        damage = self.damage(file)
        if damage:
            raise DamagedFileError(damage)
        return self.root / file.path

    def local_path(self, file: File) -> Path:
        """The path of `file`, unchecked."""
        return self.root / file.path

    def read(self, file: File) -> bytes:
        """The checked contents of `file`, which is read only once if it is intact."""
        with contextlib.suppress(OSError):
            data = (self.root / file.path).read_bytes()
            if hashlib.sha256(data).hexdigest() == file.digest:
                return data
        return self.fetch(file).read_bytes()

    def names(self, folder: str = "") -> list[str]:
        """The sorted names directly inside `folder`, or none if it does not exist."""
        path = self.root / folder
        try:
            return sorted(entry.name for entry in os.scandir(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def files(self, folder: str = "") -> Iterator[str]:
        """The names of all files in `folder`, at any depth. Links are not followed."""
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
        """Delete the folders in `folder`, and `folder` itself, that hold no file."""
        for path, _, _ in os.walk(self.root / folder, topdown=False):
            with contextlib.suppress(OSError):
                Path(path).rmdir()

    def remove(self, *names: str) -> None:
        """Delete files and whole folders, if they exist."""
        for name in names:
            path = self.root / name
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif not path.name.startswith(".nfs"):  # NFS keeps a deleted file so, while it is open.
                path.unlink(missing_ok=True)

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        """Add `line` to the file `name`. If that fails, the file is cut back to what it was."""
        with (
            explaining_writes(self.root / name),
            (self.root / name).open("a+b", buffering=0) as file,
        ):
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\0\n" + line  # Spoil a torn line for good: readers have passed it over.
            try:
                while line:
                    bytes_written = file.write(line)
                    line = line[bytes_written:]
                if flush:
                    _sync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def lines(self, name: str) -> Iterator[bytes]:
        """The lines of `name`, read as they are asked for."""
        path = self.root / name
        if path.is_file():
            with path.open("rb") as file:
                yield from file

    def check_writable(self) -> None:
        """Raise `InputError` unless the nearest folder that exists can be written to."""
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(
                f"cannot use {self.root}: {nearest} is no folder that can be written to; "
                "give another"
            )

    def may_undo_hold(self) -> bool:
        """Whether the run directory does not exist yet."""
        return not self.root.exists()

    def housekeep(
        self, work: Callable[[], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        """Do `work` at once, since it is quick on a disk."""
        work()

    def hold(self) -> AbstractContextManager[None]:
        """Take the run directory's file lock."""
        return hold_lock(self.root)

    @contextlib.contextmanager
    def exclusively(self, lock: str) -> Iterator[Storage]:
        """Wait for the file lock `lock`, and give this same storage."""
        with explaining_writes(self.root / lock), file_lock(self.root / lock):
            yield self

    def is_held(self) -> bool:
        """Whether any process has the run directory's file lock."""
        return is_locked(self.root)

    def is_lost(self) -> bool:
        """Never, since a file lock cannot be taken from a living owner."""
        return False

    def workspace(self) -> Path:
        """The run directory itself."""
        return self.root

    def _make_folder(self, folder: Path, *, flush: bool = False) -> None:
        """Make `folder` and its parents, but never a run directory that has been deleted."""
        if not folder.is_dir():
            if folder == self.root:
                raise FileNotFoundError(errno.ENOENT, "the run directory is gone")
            self._make_folder(folder.parent, flush=flush)
            folder.mkdir(exist_ok=True)
            if flush:
                _flush(folder.parent)


def write_content(path: Path, name: str, content: Content) -> File:
    """Write `content` to `path`, and describe it as the file `name`."""
    if isinstance(content, bytes):
        digest = hashlib.sha256(content).hexdigest()
        size = path.write_bytes(content)
        return File(path=name, digest=digest, size=size)
    content(path)
    return File(path=name, digest=digest_of(path), size=path.stat().st_size)


@contextlib.contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into an error for the user, which names `path`."""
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
    """The SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    """Wait until an open file or folder is on the disk."""
    full_sync = getattr(fcntl, "F_FULLFSYNC", None)
    if full_sync:
        # On macOS, `fsync` stops at the drive's cache. Some mounts there know nothing better.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)
