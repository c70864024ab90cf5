"""`Storage` in a folder of a local or mounted file system."""

import contextlib
import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from rllib_lite.errors import DamagedFileError, DiskFullError, InputError, RunError
from rllib_lite.storage.base import Content
from rllib_lite.storage.layout import SCRATCH
from rllib_lite.storage.lock import hold_lock, is_locked
from rllib_lite.storage.records import File


class LocalStorage:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Write, flush, rename."""
        target = self.root / name
        with self.draft(name) as temporary:
            self._make_folder(target.parent, flush=flush)
            if isinstance(content, bytes):
                temporary.write_bytes(content)
                digest = hashlib.sha256(content).hexdigest()
            else:
                content(temporary)
                digest = _digest(temporary)
            file = File(path=name, digest=digest, size=temporary.stat().st_size)
            if flush:
                _flush(temporary)
            temporary.replace(target)
            if flush:
                _flush(target.parent)
            return file

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        temporary = self.root / SCRATCH / f"{secrets.token_hex(8)}.tmp"
        with self.writing(name):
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
            with self.writing(str(name)), contextlib.suppress(FileNotFoundError):
                _flush(self.root / name)

    def point(self, name: str, target: str) -> None:
        """Make `name` a link to `target`, with no moment at which it leads nowhere."""
        with self.draft(name) as link:
            link.symlink_to(target)
            link.replace(self.root / name)
            _flush(self.root)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Explain a failure to write `name`."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFullError(
                    f"the disk is full: there is no room for {self.root / name}. Nothing is "
                    "damaged. Make room, then run the same command to continue"
                ) from None
            raise RunError(f"cannot write {self.root / name}: {error.strerror or error}") from None

    def damage(self, file: File) -> str | None:
        path = self.root / file.path
        try:
            intact = path.stat().st_size == file.size and _digest(path) == file.digest
        except FileNotFoundError:
            return f"{path} is missing"
        return None if intact else f"{path} does not match its digest"

    def is_untouched(self, name: str, size: int, since: float) -> bool:
        try:
            stat = os.stat(f"{self.root}/{name}")  # noqa: PTH116 - five times as fast
        except FileNotFoundError:
            return False
        return stat.st_size == size and stat.st_mtime <= since

    def fetch(self, file: File) -> Path:
        if damage := self.damage(file):
            raise DamagedFileError(damage)
        return self.root / file.path

    def read(self, file: File) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            data = (self.root / file.path).read_bytes()
            if hashlib.sha256(data).hexdigest() == file.digest:
                return data
        raise DamagedFileError(self.damage(file))

    def names(self, folder: str = "") -> list[str]:
        path = self.root / folder
        try:
            return sorted(entry.name for entry in os.scandir(path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        with self.writing(name), (self.root / name).open("a+b", buffering=0) as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                line = b"\0\n" + line  # Spoil a torn line for good: readers have passed it over.
            try:
                while line:
                    line = line[file.write(line) :]
                if flush:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def lines(self, name: str) -> Iterator[bytes]:
        if (path := self.root / name).is_file():
            with path.open("rb") as file:
                yield from file

    def hold(self) -> AbstractContextManager[None]:
        return hold_lock(self.root)

    def is_held(self) -> bool:
        return is_locked(self.root)

    def _make_folder(self, folder: Path, *, flush: bool = False) -> None:
        if not folder.is_dir():
            if folder == self.root:
                raise FileNotFoundError(errno.ENOENT, "the run directory is gone")
            self._make_folder(folder.parent, flush=flush)
            folder.mkdir(exist_ok=True)
            if flush:
                _flush(folder.parent)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
