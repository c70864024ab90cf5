"""Appending to a run's journal in a bucket, which has no append.

The object journal.jsonl holds only the journal's end, the tail, and each append replaces it with a
longer one. Older entries move to objects that never change, the parts, which `history.py` reads.
"""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rllib_lite.errors import StoreError
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.layout import JOURNAL, JOURNAL_PART, journal_part_name
from rllib_lite.storage.records import File, line_of

LONGEST_BYTES = 2**17
"""Beyond this size, older entries are moved to a part, since each append sends the whole tail."""
_OWNER_LINE_START = b'{"kind": "owner"'


class _StoredTail(NamedTuple):
    """The journal object as the store has it, without the line that names its owner."""

    part_lines: bytes
    """The lines that name the older parts."""
    entry_lines: bytes
    etag: str | None
    """None if there is no such object yet."""


class Tail:
    """Appends lines to the journal object of a run, in order, from one thread.

    The object holds a line that names its owner, lines that name older parts, and the latest
    entries. Each write names the ETag of the version before it, and a new owner begins with a
    write. So whatever an earlier owner sends is refused, however late it comes.

    Args:
        root: The run directory.
        token: The token of the owner's lease.
        check: Raises if the lease has been lost.
    """

    def __init__(self, root: Address, token: str, check: Callable[[], None]) -> None:
        self._root = root
        self._bucket = root.store
        self._key = (root / JOURNAL).key
        self._owner_line = line_of({"kind": "owner", "token": token})
        self._check_lease = check
        self._stored: _StoredTail | None = None
        """What our last write left in the store. None if the object must be read first."""
        self._waiting: list[bytes] = []
        """The lines not yet stored. They are told apart by identity, since two may be equal."""
        self._waiting_lock = threading.Lock()
        self._sender = ThreadPoolExecutor(1, "tail")
        self._is_in_doubt = False
        """Whether the last write was given up, and so may have arrived."""

    def append(self, line: bytes, *, flush: bool) -> None:
        """Queue `line`. With `flush`, wait until it is stored, and withdraw it if that fails."""
        with self._waiting_lock:
            self._waiting.append(line)
        sending = self._sender.submit(self._send_waiting)
        if flush:
            try:
                sending.result()
            except BaseException:
                self._dequeue([line])
                raise

    def settle(self) -> None:
        """Wait until all queued lines are stored."""
        self._sender.submit(self._send_waiting).result()

    def close(self) -> None:
        """Wait for the writes that are under way, and end the thread."""
        self._sender.shutdown()

    def _dequeue(self, lines: list[bytes]) -> None:
        identities = {id(line) for line in lines}
        with self._waiting_lock:
            self._waiting = [line for line in self._waiting if id(line) not in identities]

    def _send_waiting(self) -> None:
        """Store the queued lines. After an error they stay, so that no later one overtakes them."""
        with self._waiting_lock:
            lines = list(self._waiting)
        if not lines:
            return
        while not self._try_to_append(lines):
            pass  # The object had changed. The next try reads it, and checks the lease.
        self._dequeue(lines)

    def _try_to_append(self, lines: list[bytes]) -> bool:
        """Make one conditional write that adds `lines`. Returns whether the store took it."""
        stored = self._stored or self._read()
        self._stored = None
        if self._is_in_doubt:
            lines = [line for line in lines if line not in stored.entry_lines]
        new_lines = b"".join(lines)

        if len(stored.entry_lines) > max(LONGEST_BYTES, len(stored.part_lines)):
            part_lines = stored.part_lines + self._write_part(stored.entry_lines)
            entry_lines = new_lines
        else:
            part_lines = stored.part_lines
            entry_lines = stored.entry_lines + new_lines

        self._is_in_doubt = True
        content = self._owner_line + part_lines + entry_lines
        etag = self._bucket.swap(self._key, content, stored.etag)
        if not etag:
            return False
        self._stored = _StoredTail(part_lines, entry_lines, etag)
        self._is_in_doubt = False
        return True

    def _read(self) -> _StoredTail:
        journal_object = self._bucket.get(self._key)
        self._check_lease()  # After the read, so that a takeover from now on changes the ETag.
        if journal_object is None:
            return _StoredTail(b"", b"", None)
        content, meta = journal_object
        lines = content.splitlines(keepends=True)
        lines = [line for line in lines if not line.startswith(_OWNER_LINE_START)]
        part_count = 0
        while part_count < len(lines) and lines[part_count].startswith(JOURNAL_PART):
            part_count += 1
        part_lines = b"".join(lines[:part_count])
        entry_lines = b"".join(lines[part_count:])
        if entry_lines and not entry_lines.endswith(b"\n"):
            entry_lines += b"\0\n"  # Spoil a torn line for good: readers have passed it over.
        return _StoredTail(part_lines, entry_lines, meta.etag)

    def _write_part(self, lines: bytes) -> bytes:
        """Store `lines` as an object named by their digest, and return the line that names it."""
        digest = hashlib.sha256(lines).hexdigest()
        file = File(path=journal_part_name(digest), digest=digest, size=len(lines))
        key = (self._root / file.path).key
        is_written = self._bucket.swap(key, lines, None)
        if not is_written and not self._bucket.head(key):
            raise StoreError(f"cannot write {self._root / file.path}; run the same command again")
        return line_of({"kind": "part", **file.model_dump()})
