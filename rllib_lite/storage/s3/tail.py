"""Appending to the journal in a store that has no append: its end is swapped for a longer one."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rllib_lite.errors import StoreError
from rllib_lite.storage.buckets.address import Address
from rllib_lite.storage.layout import JOURNAL, JOURNAL_PART, journal_part_name
from rllib_lite.storage.records import File, line_of

LONGEST_BYTES = 2**17
_OWNER = b'{"kind": "owner"'


class Tail:
    """The object holds a line that names its owner, lines that name older parts, and the rest.

    Each write names the version before it, and a new owner begins with one. So whatever an
    earlier owner sends is refused, however late it comes.
    """

    def __init__(self, root: Address, token: str, check: Callable[[], None]) -> None:
        self._root, self._bucket, self._key = root, root.store, (root / JOURNAL).key
        self._owner, self._check = line_of({"kind": "owner", "token": token}), check
        self._known: tuple[bytes, bytes, str | None] | None = None
        """The lines of parts, the other lines, and the ETag."""
        self._waiting, self._guard = list[bytes](), threading.Lock()
        self._sender = ThreadPoolExecutor(1, "tail")
        self._is_in_doubt = False
        """Whether the last write was given up, and so may have arrived."""

    def append(self, line: bytes, *, flush: bool) -> None:
        with self._guard:
            self._waiting.append(line)
        sent = self._sender.submit(self._send_waiting)
        if flush:
            try:
                sent.result()
            except BaseException:
                with self._guard:
                    self._waiting = [own for own in self._waiting if own is not line]
                raise

    def settle(self) -> None:
        self._sender.submit(self._send_waiting).result()

    def close(self) -> None:
        self._sender.shutdown()

    def _send_waiting(self) -> None:
        """Lines that could not be sent stay, so that no later one overtakes them."""
        with self._guard:
            lines = [*self._waiting]
        while lines:
            parts, rest, etag = self._known or self._read()
            self._known = None
            new = b"".join(own for own in lines if not (self._is_in_doubt and own in rest))
            rest += new
            if len(rest) - len(new) > max(LONGEST_BYTES, len(parts)):
                parts, rest = parts + self._set_aside(rest[: len(rest) - len(new)]), new
            self._is_in_doubt = True
            if etag := self._bucket.swap(self._key, self._owner + parts + rest, etag):
                self._known, self._is_in_doubt = (parts, rest, etag), False
                with self._guard:
                    self._waiting = [
                        own for own in self._waiting if all(own is not one for one in lines)
                    ]
                return

    def _read(self) -> tuple[bytes, bytes, str | None]:
        found = self._bucket.get(self._key)
        self._check()  # After the read, so that a takeover from now on changes the ETag.
        lines = (
            [own for own in found[0].splitlines(True) if not own.startswith(_OWNER)]
            if found
            else []
        )
        count = next(
            (at for at, own in enumerate(lines) if not own.startswith(JOURNAL_PART)), len(lines)
        )
        rest = b"".join(lines[count:])
        torn = b"\0\n" if rest and not rest.endswith(b"\n") else b""
        return b"".join(lines[:count]), rest + torn, found[1].etag if found else None

    def _set_aside(self, lines: bytes) -> bytes:
        digest = hashlib.sha256(lines).hexdigest()
        file = File(path=journal_part_name(digest), digest=digest, size=len(lines))
        key = (self._root / file.path).key
        if not (self._bucket.swap(key, lines, None) or self._bucket.head(key)):
            raise StoreError(f"cannot write {self._root / file.path}; run the same command again")
        return line_of({"kind": "part", **file.model_dump()})
