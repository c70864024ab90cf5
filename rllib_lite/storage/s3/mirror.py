"""A local folder for files that grow in place, which are uploaded now and then."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rllib_lite.errors import Error

_PAUSE_SECONDS, _BYTES_PER_SECOND = 2, 50_000
"""A file is sent whole, so a larger one is sent less often."""
_LOCAL = "wandb"


class Mirror:
    def __init__(
        self,
        folder: Path,
        download: Callable[[str], bytes | None],
        upload: Callable[[str, bytes], object],
    ) -> None:
        self.folder, self._download, self._upload = folder, download, upload
        self._sent: dict[Path, tuple[tuple[int, int], float]] = {}
        """How each file looked at its last upload, and when that was."""
        self._sending = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> Path:
        """That of the local copy, which begins as what the store has."""
        if not (path := self.folder / name).exists():
            with self._sending:
                path.parent.mkdir(parents=True, exist_ok=True)
                if (content := self._download(name)) is not None:
                    path.write_bytes(content)
                    self._sent[path] = _look(path), time.monotonic()
        return path

    def drop(self, name: str) -> None:
        if (path := self.folder / name).is_file():
            with self._sending:
                path.unlink()

    @contextlib.contextmanager
    def kept_up(self) -> Iterator[None]:
        over = threading.Event()

        def follow() -> None:
            while not over.wait(_PAUSE_SECONDS):
                self._send(everything=False)

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            over.set()
            self._send(everything=True)

    def _send(self, *, everything: bool) -> None:
        """These files are copies of what the journal has, so a failure costs nothing."""
        with self._sending, contextlib.suppress(Error, OSError):
            for path in self.folder.rglob("[!.]*"):
                name, now = path.relative_to(self.folder), time.monotonic()
                if name.parts[0] == _LOCAL or not path.is_file():
                    continue
                look, (sent, at) = _look(path), self._sent.get(path, ((0, 0), 0))
                if look != sent and (everything or now > at + sent[0] / _BYTES_PER_SECOND):
                    self._upload(str(name), path.read_bytes())
                    self._sent[path] = look, now


def _look(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_size, stat.st_mtime_ns
