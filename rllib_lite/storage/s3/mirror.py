"""A local folder for files that grow in place, such as metrics.jsonl and the loggers' files.

A bucket cannot append to an object, so the owner of a run appends to local copies, which are
uploaded whole now and then. The journal must be durable, and goes through `tail.py` instead.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rllib_lite.errors import Error

_PAUSE_SECONDS = 2
"""How often the folder is searched for changed files."""
_BYTES_PER_SECOND = 50_000
"""The average upload rate of one file. A file is sent whole, so a larger one is sent less often."""
_NEVER_UPLOADED = "wandb"
"""The folder of Weights & Biases, which stays on this machine."""


class _Version(NamedTuple):
    """What shows that a local file has changed."""

    size: int
    modified_ns: int


class _Upload(NamedTuple):
    """The version of a file that the store has, and when it got it, by `time.monotonic`."""

    version: _Version
    time: float


_NO_UPLOAD = _Upload(_Version(0, 0), 0)


class Mirror:
    """A local folder whose changed files are uploaded in the background.

    Args:
        folder: The local folder, which is made if it is missing.
        download: Gives the stored content of a name, or None if the store has none.
        upload: Stores content under a name.
    """

    def __init__(
        self,
        folder: Path,
        download: Callable[[str], bytes | None],
        upload: Callable[[str, bytes], object],
    ) -> None:
        self.folder = folder
        self._download = download
        self._upload = upload
        self._last_uploads: dict[Path, _Upload] = {}
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> Path:
        """The path of the local copy of `name`, which begins with what the store has."""
        path = self.folder / name
        if not path.exists():
            with self._lock:
                path.parent.mkdir(parents=True, exist_ok=True)
                content = self._download(name)
                if content is not None:
                    path.write_bytes(content)
                    self._last_uploads[path] = _Upload(_version_of(path), time.monotonic())
        return path

    def drop(self, name: str) -> None:
        """Delete the local copy of `name`, so that it is not uploaded over a newer object."""
        path = self.folder / name
        if path.is_file():
            with self._lock:
                path.unlink()

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        """Upload changes from a thread while the block runs, and all that are left at its end."""
        stop = threading.Event()

        def keep_uploading() -> None:
            while not stop.wait(_PAUSE_SECONDS):
                self._upload_changes(everything=False)

        threading.Thread(target=keep_uploading, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
            self._upload_changes(everything=True)

    def _upload_changes(self, *, everything: bool) -> None:
        """Upload the changed files that are due, or with `everything` all changed files."""
        # These files are copies of what the journal has, so a failure costs nothing.
        with self._lock, contextlib.suppress(Error, OSError):
            for path in self.folder.rglob("[!.]*"):
                name = path.relative_to(self.folder)
                now = time.monotonic()
                if name.parts[0] == _NEVER_UPLOADED or not path.is_file():
                    continue
                version = _version_of(path)
                last_upload = self._last_uploads.get(path, _NO_UPLOAD)
                is_due = now > last_upload.time + last_upload.version.size / _BYTES_PER_SECOND
                if version != last_upload.version and (everything or is_due):
                    self._upload(str(name), path.read_bytes())
                    self._last_uploads[path] = _Upload(version, now)


def _version_of(path: Path) -> _Version:
    status = path.stat()
    return _Version(status.st_size, status.st_mtime_ns)
