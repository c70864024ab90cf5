"""Noticing which of the named paths the user's code writes to, so that those do not count as data.

A file that merely changes during a run proves nothing: another program may be refreshing the
data. So the evidence is Python's own audit events, raised in the process that makes the write.
"""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from rllib_lite.user_code.named_files import NamedPath, joined

_VARYING = re.compile(r"tmp[a-z0-9_]{8}|[0-9a-f]{8,}(-[0-9a-f]{4,})*|\d+")
"""The parts that vary in a series of file names: temporary names, ids and numbers."""
_MOST_OF_A_SERIES = 20
"""Once so many files of a series have been written over, the whole series is an output."""
_MOST_OUTPUTS = 1000
"""The most outputs that one watch records, since each takes a file in the run directory."""

# An output is recorded as one of three texts:
#   logs/episode-1.csv        the code writes over this file
#   logs/episode-#.csv        it writes over all files of this series
#   new logs/episode-#.csv    it makes such files. One that it only makes and reads is still data.


def series_of(text: str, name: str) -> str:
    """The file `name` inside the named path `text`, with # for its numbers and random parts."""
    return joined(text, _VARYING.sub("#", name))


def is_rewritten(text: str, name: str, outputs: Collection[str]) -> bool:
    """Whether the recorded `outputs` say that the code writes over that file."""
    return joined(text, name) in outputs or series_of(text, name) in outputs


def is_created(text: str, name: str, outputs: Collection[str]) -> bool:
    """Whether the recorded `outputs` say that the code makes files like that one."""
    return f"new {series_of(text, name)}" in outputs


class WriteWatch:
    """Calls `record` once for each output among `paths`, before the write is made."""

    def __init__(self, paths: Sequence[NamedPath], record: Callable[[str], object]) -> None:
        self._paths = paths
        self._record = record
        self._recorded: set[str] = set()
        self._series_sizes: Counter[str] = Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notice this process's writes, from any of its threads, while the block runs."""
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
        """Record the file `target`, which is about to be written, if it is in a named path."""
        for path in self._paths:
            if not target.is_relative_to(path.root):
                continue
            name = "/".join(target.relative_to(path.root).parts)
            is_hidden = any(part.startswith(".") for part in name.split("/"))
            if is_hidden or (path.pattern and not target.match(path.pattern)):
                continue
            series = series_of(path.text, name)
            if not target.exists():
                self._record_once(f"new {series}")
            elif self._series_sizes[series] >= _MOST_OF_A_SERIES:
                self._record_once(series)
            elif self._record_once(joined(path.text, name)):
                self._series_sizes[series] += 1

    def _record_once(self, output: str) -> bool:
        """Record `output`, unless it is a repeat or over the limit. Returns whether it did."""
        if output in self._recorded or len(self._recorded) >= _MOST_OUTPUTS:
            return False
        self._recorded.add(output)  # First, since recording it writes a file too.
        self._record(output)
        return True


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
    if event == "open" and _surely_writes(file=arguments[0], flags=arguments[2]):
        target = arguments[0]
    elif event == "os.rename":
        target = arguments[1]
    else:
        return
    if isinstance(target, int):  # A file that is open already.
        return
    real_target = Path(os.path.realpath(os.fsdecode(target)))
    for watch in list(_watches):
        watch.notice(real_target)


def _surely_writes(file: Any, flags: int) -> bool:
    """Whether opening `file` with `flags` means that it is written.

    The modes r+ and a+ on an existing file do not count: np.memmap uses r+ even if it only reads.
    """
    if flags & (os.O_WRONLY | os.O_TRUNC):
        return True
    if not flags & os.O_CREAT or isinstance(file, int):
        return False
    return not os.path.lexists(file)
