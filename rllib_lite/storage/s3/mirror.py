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
        self._sent: dict[Path, tuple[int, float]] = {}
        """The size and the time of each file's last upload."""
        self._sending = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, name: str) -> Path:
        """That of the local copy, which begins as what the store has."""
        if not (path := self.folder / name).exists():
            with self._sending:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._sent[path] = path.write_bytes(self._download(name) or b""), time.monotonic()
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
                size, at = self._sent.get(path, (0, 0))
                if path.stat().st_size != size and (
                    everything or now > at + size / _BYTES_PER_SECOND
                ):
                    self._upload(str(name), content := path.read_bytes())
                    self._sent[path] = len(content), now
