"""The `Storage` seam: all that the flow's process and the workers do to a run directory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from rllib_lite.storage.records import File

Content = bytes | Callable[[Path], object]
"""A file's bytes, or a function that writes them to the path that it is given."""


class Storage(Protocol):
    """Names are relative to the run directory. Workers get a pickled copy of this object."""

    root: Path

    def write(self, name: str, content: Content, *, flush: bool = True) -> File:
        """Leave `name` holding either what it did before or all of `content`.

        Without `flush` the file survives a killed process, and a power cut after `make_durable`.
        """

    def draft(self, name: str) -> AbstractContextManager[Path]:
        """A local path at which to prepare `name`, which is removed afterwards."""

    def copy(self, file: File, name: str) -> File:
        """Give `file` a second name, unflushed."""

    def make_durable(self, files: Iterable[File]) -> None: ...

    def fetch(self, file: File) -> Path:
        """A local path with the contents of `file`. Raises `DamagedFileError` on other contents."""

    def read(self, file: File) -> bytes:
        """The contents of `file`. Raises `DamagedFileError` on other contents."""

    def damage(self, file: File) -> str | None:
        """What is wrong with `file`, or None if it matches its digest."""

    def is_untouched(self, name: str, size: int, since: float) -> bool:
        """Whether `name` has this size and is no newer than `since`. Reads none of it."""

    def names(self, folder: str = "") -> list[str]: ...

    def remove(self, name: str) -> None: ...

    def append(self, name: str, line: bytes, *, flush: bool) -> None: ...

    def lines(self, name: str) -> Iterator[bytes]:
        """The lines of `name`, or none if it does not exist."""

    def hold(self) -> AbstractContextManager[None]:
        """Own the run directory, making it if need be. Raises `BusyError` if another does."""

    def is_held(self) -> bool: ...
