"""The files of a run directory: their names, and writing and reading them safely.

The flow's process and the workers all go through this class, so it is the one to replace for
another kind of storage.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rllib_lite.errors import DamagedFileError, DiskFullError, RunError
from rllib_lite.runtime.records import File

CONFIG = "config.yaml"
JOURNAL = "journal.jsonl"
METRICS = "metrics.jsonl"
CURVE = "curve.png"
START = "start.safetensors"
CHECKPOINTS = "checkpoints"
ROLLOUTS = "rollouts"
EVALUATIONS = "evaluations"
IMAGINED = "imagined"
PROBLEMS = "problems"
SCRATCH = ".scratch"


def batch_name(iteration: int, round: int) -> str:
    return f"{ROLLOUTS}/{iteration:06}{f'-{round}' if round else ''}.arrow"


def part_name(iteration: int, round: int, rank: int) -> str:
    return f"{SCRATCH}/{iteration:06}-{round}-{rank}.arrow"


def verdicts_name(iteration: int) -> str:
    return f"groups/{iteration:06}.parquet"


def state_name(iteration: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/state.safetensors"


def behind_name(iteration: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/behind.safetensors"


def fitted_name(iteration: int) -> str:
    return f"{SCRATCH}/{iteration:06}.safetensors"


def imagined_name(iteration: int) -> str:
    return f"{IMAGINED}/{iteration:06}.arrow"


def open_episodes_name(iteration: int, rank: int) -> str:
    return f"{CHECKPOINTS}/{iteration:06}/episodes-{rank}.arrow"


def results_name(iteration: int, label: str) -> str:
    return f"{EVALUATIONS}/{iteration:06}-{label}.parquet"


def iteration_of(name: str) -> int | None:
    """The iteration that a file or folder of ours belongs to, by its last name."""
    match = re.fullmatch(r"(\d{6,})((-\d+)*\.arrow|\.safetensors)?", name)
    return int(match[1]) if match else None


class RunFiles:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(
        self, name: str, content: bytes | Callable[[Path], object], *, flush: bool = True
    ) -> File:
        """Write, flush, rename: `name` holds either what it did before or all of `content`.

        `content` may be a function that writes to the path it is given. Without `flush` the file
        survives a killed process, but a power cut only after `make_durable`.
        """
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
        """A scratch path at which to prepare `name`."""
        temporary = self.root / SCRATCH / f"{secrets.token_hex(8)}.tmp"
        with self.writing(name):
            try:
                self._make_folder(temporary.parent)
                yield temporary
            finally:
                temporary.unlink(missing_ok=True)

    def keep(self, name: str, file: File) -> File:
        """Give `file` a second name, unflushed, without copying it where links are possible."""

        def link(path: Path) -> None:
            try:
                path.hardlink_to(self.root / file.path)
            except OSError:
                shutil.copyfile(self.verified(file), path)

        kept = self.write(name, link, flush=False)
        if kept.digest != file.digest:
            raise self._damaged(file)
        return kept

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

    def intact(self, file: File) -> bool:
        path = self.root / file.path
        try:
            return path.stat().st_size == file.size and _digest(path) == file.digest
        except FileNotFoundError:
            return False

    def verified(self, file: File) -> Path:
        if not self.intact(file):
            raise self._damaged(file)
        return self.root / file.path

    def read(self, file: File) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            data = (self.root / file.path).read_bytes()
            if hashlib.sha256(data).hexdigest() == file.digest:
                return data
        raise self._damaged(file)

    def damage(self, file: File) -> str:
        """What is wrong with a file that is not intact."""
        path = self.root / file.path
        return f"{path} " + ("does not match its digest" if path.exists() else "is missing")

    def names(self, folder: str) -> list[str]:
        path = self.root / folder
        return sorted(entry.name for entry in os.scandir(path)) if path.is_dir() else []

    def remove(self, name: str) -> None:
        path = self.root / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def _damaged(self, file: File) -> DamagedFileError:
        return DamagedFileError(self.damage(file))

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
