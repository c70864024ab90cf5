"""The `Storage` protocol: all that the flow's process and the workers do to a run directory.

`local.py` implements it on a disk and `s3/storage.py` in a bucket, and `storage_at` chooses. The
owner is the one process that is inside `hold`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypeVar

from rllib_lite.storage.places import Place
from rllib_lite.storage.records import File

T = TypeVar("T")
R = TypeVar("R")
Content = bytes | Callable[[Path], object]
"""A file's bytes, or a function that writes them to the path that it is given."""


class Storage(Protocol):
    """The files of one run directory, by names that are relative to it.

    Workers get a pickled copy of this object.
    """

    how_to_share: str
    """Advice for an error message: what it takes for a cluster's nodes to use this storage."""

    @property
    def root(self) -> Place:
        """The run directory's path or address."""

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Leave `name` holding either what it did before or all of `content`.

        Without `flush` the file survives a killed process, and a power cut after `make_durable`.
        """

    def draft(self, name: str) -> AbstractContextManager[Path]:
        """A local path at which to prepare `name`, which is removed afterwards."""

    def copy(self, file: File, name: str) -> File:
        """Give `file` the second name `name`. The copy is durable after `make_durable`."""

    def make_durable(self, files: Iterable[File]) -> None:
        """Wait until `files`, which were written without a flush, would survive a power cut."""

    def fetch(self, file: File) -> Path:
        """A local path with the contents of `file`. Raises `DamagedFileError` on other contents."""

    def local_path(self, file: File) -> Path:
        """Like `fetch`, but a file that is already on this machine is not checked."""

    def read(self, file: File) -> bytes:
        """The contents of `file`. Raises `DamagedFileError` on other contents."""

    def damage(self, file: File) -> str | None:
        """What is wrong with `file`, or None if it matches its digest."""

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Like `map`, for a `function` that uses this storage. In a bucket, calls overlap."""

    def stats(self, folder: str) -> dict[str, tuple[int, float]]:
        """By name, each file's size and a time at or after which it was last changed."""

    def names(self, folder: str = "") -> list[str]:
        """The sorted names of the files and folders directly inside `folder`."""

    def files(self, folder: str = "") -> Iterator[str]:
        """The names of all files in `folder`, at any depth, relative to the run directory."""

    def remove(self, *names: str) -> None:
        """Delete files, or folders with all that is in them, if they exist."""

    def remove_if_empty(self, folder: str) -> None:
        """Delete `folder` and the folders inside it, as far as they hold no file."""

    def append(self, name: str, line: bytes, *, flush: bool) -> None:
        """Add `line` to the end of `name`, and with `flush` wait until it is durable.

        Only the owner may. In a bucket, only the journal's lines are sure to be durable.
        """

    def point(self, name: str, target: str) -> None:
        """Make `name` a link to `target`, where there are links."""

    def workspace(self) -> Path:
        """A local folder whose files end up in the run directory. Only the owner has one."""

    def lines(self, name: str) -> Iterator[bytes]:
        """The lines of `name`, or none if it does not exist."""

    def check_writable(self) -> None:
        """Refuse a place where no run can be kept, as far as that is known without writing."""

    def may_undo_hold(self) -> bool:
        """Whether `hold` is going to make a new folder, which is safe to remove again."""

    def housekeep(
        self, work: Callable[[], None], defer: Callable[[Callable[[], None]], None]
    ) -> None:
        """Do `work` on files now if that is quick, or else hand it to `defer`."""

    def hold(self) -> AbstractContextManager[None]:
        """Own the run directory, making it if need be. Raises `BusyError` if another does."""

    def exclusively(self, lock: str) -> AbstractContextManager["Storage"]:
        """Wait for a short turn at the lock file `lock`. Gives the storage to write with."""

    def is_held(self) -> bool:
        """Whether any process owns the run directory now."""

    def is_lost(self) -> bool:
        """Whether another process has taken over the run directory that this one held."""
