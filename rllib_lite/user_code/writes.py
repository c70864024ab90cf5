"""Noticing which of the named paths the user's code writes to, so that those do not count as data.

A file that merely changes during a run proves nothing: another program may be refreshing the
data. So the evidence is Python's own audit events, raised in the process that makes the write.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from rllib_lite.user_code.named_files import NamedPath, joined

_NUMBER = re.compile(r"[0-9a-f]{8,}(-[0-9a-f]{4,})*|\d+")
_SURELY_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND
"""Not O_RDWR alone, with which np.memmap opens a file that it only reads."""
_MOST_OUTPUTS = 1000


def output_name(text: str, name: str) -> str:
    """How the file `name` inside the named path `text` is recorded as an output.

    Numbers are left out, so that episode-1.mp4 stands for all later episodes.
    """
    return joined(text, _NUMBER.sub("#", name))


def is_output(text: str, name: str, outputs: Collection[str]) -> bool:
    """Whether that file, or a folder that holds it, is among the recorded `outputs`."""
    folders = [str(folder) for folder in PurePosixPath(name).parents if folder.name]
    return any(output_name(text, part) in outputs for part in (name, *folders, ""))


class WriteWatch:
    """Calls `record` once with the `output_name` of each write to `paths`, before it is made."""

    def __init__(self, paths: Sequence[NamedPath], record: Callable[[str], object]) -> None:
        self._paths = paths
        self._record = record
        self._recorded: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self._paths:
            yield
            return
        _listen()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)

    def notice(self, target: Path) -> None:
        for path in self._paths:
            if not target.is_relative_to(path.root) or (path.pattern and target == path.root):
                continue
            name = "/".join(target.relative_to(path.root).parts)
            is_hidden = any(part.startswith(".") for part in name.split("/"))
            if is_hidden or (path.pattern and not target.match(path.pattern)):
                continue
            output = output_name(path.text, name)
            if output not in self._recorded and len(self._recorded) < _MOST_OUTPUTS:
                self._recorded.add(output)  # First, since recording it writes a file too.
                self._record(output)


_watches: list[WriteWatch] = []
_is_listening = False


def _listen() -> None:
    """Add our audit hook, once: Python has no way to remove one."""
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches:
        return
    if event == "open" and arguments[2] & _SURELY_WRITES:
        target = arguments[0]
    elif event == "os.rename":
        target = arguments[1]
    elif event == "os.mkdir" and not os.path.lexists(arguments[0]):
        target = arguments[0]
    else:
        return
    if isinstance(target, int):  # A file that is open already.
        return
    real_target = Path(os.path.realpath(os.fsdecode(target)))
    for watch in list(_watches):
        watch.notice(real_target)
