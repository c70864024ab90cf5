"""The lease that gives a folder of a bucket one owner at a time, as a file lock does on a disk.

The owner keeps rewriting one object, with conditional writes. Another process may take the lease
over once that object has stopped changing. Writers call `Claim.check` to learn whether it has.
"""

import contextlib
import json
import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rllib_lite.errors import BusyError, Error, InputError, LeaseLostError, StoreError
from rllib_lite.storage.buckets.bucket import Bucket, Meta, bucket_named
from rllib_lite.storage.lock import hold_lock, is_locked, process_name
from rllib_lite.storage.s3.cache import cache_folder

_log = logging.getLogger(__name__)
LEASE_SECONDS = 30.0
"""How long a lease lasts without renewal. The owner renews it six times in that time.

Only the wait before a takeover depends on clocks. Safety rests on conditional writes.
"""
_SKEW_SECONDS = 300
"""The most that our clock is taken to differ from the store's."""


@dataclass(frozen=True)
class Claim:
    """Identifies the lease that a process writes under. The owner sends it to its workers."""

    bucket: str
    key: str
    token: str
    """A random text that the lease object holds while the lease is ours."""

    def check(self) -> None:
        """Raise `LeaseLostError` unless the lease is still ours. Takes one request."""
        holder = _holder(bucket_named(self.bucket).get(self.key))
        if holder.get("token") != self.token:
            raise self.lost(holder.get("owner"))

    def lost(self, to: str | None = None) -> LeaseLostError:
        """The error for a lost lease. `to` is the new owner's name, if it is known."""
        return LeaseLostError(
            f"s3://{self.bucket}/{self.key.rpartition('/')[0]} was taken over by "
            f"{to or 'another process'} while this one was frozen or cut off, so this one stops. "
            "Nothing is damaged"
        )


def _holder(lease_object: tuple[bytes, Meta] | None) -> dict[str, str]:
    """The `token` and the `owner` that a lease object names. Empty if the lease is free.

    A folder that was copied from a disk has plain text there, which counts as free.
    """
    if lease_object is None:
        return {}
    content, _ = lease_object
    with contextlib.suppress(ValueError, TypeError, KeyError):
        holder = json.loads(content)
        if re.fullmatch(r"[0-9a-f]{32}", holder["token"]):
            return holder
    return {}


def _home(token: str) -> Path:
    """The owner's folder on its own machine, where its lock shows at once that it has died."""
    return cache_folder("owners") / token


def _has_died_here(token: str) -> bool:
    """Whether the owner of `token` ran on this machine, and died without releasing it."""
    return _home(token).is_dir() and not is_locked(_home(token))


def is_leased(bucket: Bucket, key: str) -> bool:
    """Whether the lease at `key` has an owner that seems to be alive."""
    lease_object = bucket.get(key)
    holder = _holder(lease_object)
    if not holder or _has_died_here(holder["token"]):
        return False
    assert lease_object
    _, meta = lease_object
    return time.time() - meta.modified < LEASE_SECONDS + 1  # The store's times are whole seconds.


class Lease:
    """Ownership of a bucket's folder, recorded in the object `key` and renewed by a thread."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self.claim = Claim(bucket.name, key, secrets.token_hex(16))
        self.home = _home(self.claim.token)
        """A local folder that exists, and is locked, while the lease is held."""
        self.is_lost = False
        """Whether a renewal has found that the lease is no longer ours."""
        self._etag = ""
        self._heartbeats = 0
        self._watched_etag = ""
        """The version of another owner's lease that we are waiting out."""
        self._takeover_at = 0.0
        """When that version has run out, by `time.monotonic`."""

    @contextlib.contextmanager
    def held(self, *, waits: bool) -> Iterator[None]:
        """Take the lease, keep renewing it, and release it at the end.

        Without `waits`, raises `BusyError` as soon as another owner shows a sign of life.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.home, ignore_errors=True)
            stack.enter_context(hold_lock(self.home))
            self._take(waits)
            stop = threading.Event()
            renewer = threading.Thread(target=self._renew, args=[stop], daemon=True)
            renewer.start()
            try:
                yield
            finally:
                stop.set()
                renewer.join()
                with contextlib.suppress(Error):  # A lease that is not released runs out.
                    self._bucket.swap(self._key, b"{}", self._etag)

    def _next_content(self) -> bytes:
        """The lease object's next version. The count gives each version another ETag."""
        self._heartbeats += 1
        holder = {
            "version": 1,
            "token": self.claim.token,
            "owner": process_name(),
            "beat": self._heartbeats,
        }
        return json.dumps(holder).encode()

    def _take(self, waits: bool) -> None:
        """Become the owner, once the lease is free, has run out, or its owner has died."""
        while True:
            lease_object = self._watch_until_free(waits)
            previous_etag = None
            if lease_object:
                _, meta = lease_object
                previous_etag = meta.etag
            etag = self._bucket.swap(self._key, self._next_content(), previous_etag)
            if etag:
                break
        self._etag = etag
        previous_holder = _holder(lease_object)
        if previous_holder and _has_died_here(previous_holder["token"]):
            shutil.rmtree(_home(previous_holder["token"]), ignore_errors=True)

    def _watch_until_free(self, waits: bool) -> tuple[bytes, Meta] | None:
        """Poll the lease object until it may be taken, and return it as it was last read."""
        while True:
            lease_object = self._bucket.get(self._key)
            holder = _holder(lease_object)
            if not lease_object or not holder:
                return lease_object
            _, meta = lease_object
            if _has_died_here(holder["token"]):
                self._takeover_at = 0.0
            elif meta.etag != self._watched_etag:
                self._watch_version(meta, holder.get("owner"), waits)
            if time.monotonic() >= self._takeover_at:
                return lease_object
            time.sleep(LEASE_SECONDS / 100)

    def _watch_version(self, meta: Meta, owner: str | None, waits: bool) -> None:
        """Start the wait for this version of another owner's lease to run out."""
        folder = f"s3://{self._bucket.name}/{self._key.rpartition('/')[0]}"
        if self._watched_etag and not waits:  # A second version shows that the owner is alive.
            raise BusyError(
                f"{folder} is in use by {owner}. Wait for it, stop it, or use another folder"
            )
        self._watched_etag = meta.etag
        age = time.time() - meta.modified
        if age >= _SKEW_SECONDS:  # Too old to be explained by clocks that differ.
            self._takeover_at = time.monotonic()
            return
        # The age compares two clocks, so at least half of a lease is waited whatever it says.
        seconds_left = min(max(LEASE_SECONDS - age, LEASE_SECONDS / 2), LEASE_SECONDS)
        self._takeover_at = time.monotonic() + seconds_left
        if not waits:
            _log.warning(
                "%s is held by %s. Waiting up to %.0f s to see whether that is alive.",
                folder,
                owner,
                seconds_left,
            )

    def _renew(self, stop: threading.Event) -> None:
        """Keep renewing the lease until `stop` is set or the lease is lost."""
        while not stop.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(StoreError):  # After an outage it may well still be ours.
                etag = self._bucket.swap(self._key, self._next_content(), self._etag)
                if etag:
                    self._etag = etag
                    continue
                lease_object = self._bucket.get(self._key)
                if not lease_object or _holder(lease_object).get("token") != self.claim.token:
                    self.is_lost = True
                    return
                # A write of ours arrived after it had been given up, and changed the ETag.
                _, meta = lease_object
                self._etag = meta.etag


def _honours_conditional_writes(bucket: Bucket, key: str) -> bool:
    first_etag = bucket.swap(key, b"1", None)
    if not first_etag:
        return False
    if not bucket.swap(key, b"2", first_etag):
        return False
    if bucket.swap(key, b"3", None):  # Creating an object that exists must fail.
        return False
    return not bucket.swap(key, b"4", first_etag)  # So must a write with a stale ETag.


def refuse_without_conditional_writes(bucket: Bucket, key: str) -> None:
    """Raise `InputError` for a store that takes the headers of conditional writes and ignores them.

    `key` is a free key, which the test writes and then deletes.
    """
    is_sound = _honours_conditional_writes(bucket, key)
    bucket.delete([key], lambda: None)
    if not is_sound:
        raise InputError(
            f"s3://{bucket.name} does not honour conditional writes (If-Match and If-None-Match), "
            "without which two processes could both own a run. Upgrade the store, or use another"
        )
