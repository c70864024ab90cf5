"""Owning a folder of a bucket, by an object that its owner keeps writing again."""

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
from rllib_lite.storage.lock import hold_lock, is_locked, own_name
from rllib_lite.storage.s3.cache import cache_folder

_log = logging.getLogger(__name__)
LEASE_SECONDS = 30.0
"""It is renewed six times in this while. Nothing but the wait for a takeover goes by clocks."""
_SKEW_SECONDS = 300
"""The most that our clock is taken to differ from the store's."""


@dataclass(frozen=True)
class Claim:
    """Which lease a process writes under. It goes to the workers too."""

    bucket: str
    key: str
    token: str

    def check(self) -> None:
        found = bucket_named(self.bucket).get(self.key)
        if (holder := _holder(found)).get("token") != self.token:
            raise self.lost(holder.get("owner"))

    def lost(self, to: str | None = None) -> LeaseLostError:
        return LeaseLostError(
            f"s3://{self.bucket}/{self.key.rpartition('/')[0]} was taken over by "
            f"{to or 'another process'} while this one was frozen or cut off, so this one stops. "
            "Nothing is damaged"
        )


def _holder(found: tuple[bytes, Meta] | None) -> dict[str, str]:
    """Empty if the lease is free. A folder that was copied from a disk has text there."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        if found and re.fullmatch(r"[0-9a-f]{32}", (facts := json.loads(found[0]))["token"]):
            return facts
    return {}


def _home(token: str) -> Path:
    """The owner's folder on its own machine, where its lock shows at once that it has died."""
    return cache_folder("owners") / token


def _has_died_here(token: str) -> bool:
    return _home(token).is_dir() and not is_locked(_home(token))


def is_leased(bucket: Bucket, key: str) -> bool:
    if not (holder := _holder(found := bucket.get(key))) or _has_died_here(holder["token"]):
        return False
    assert found
    return time.time() - found[1].modified < LEASE_SECONDS + 1


class Lease:
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self.claim = Claim(bucket.name, key, secrets.token_hex(16))
        self.home, self.is_lost = _home(self.claim.token), False
        self._etag, self._beats = "", 0

    @contextlib.contextmanager
    def held(self, *, waits: bool) -> Iterator[None]:
        """Without `waits`, raises `BusyError` as soon as another owner shows a sign of life."""
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.home, ignore_errors=True)
            stack.enter_context(hold_lock(self.home))
            self._take(waits)
            over = threading.Event()
            (renewing := threading.Thread(target=self._renew, args=[over], daemon=True)).start()
            try:
                yield
            finally:
                over.set()
                renewing.join()
                with contextlib.suppress(Error):  # It runs out by itself.
                    self._bucket.swap(self._key, b"{}", self._etag)

    def _text(self) -> bytes:
        self._beats += 1
        facts = {"version": 1, "token": self.claim.token, "owner": own_name(), "beat": self._beats}
        return json.dumps(facts).encode()

    def _take(self, waits: bool) -> None:
        folder, watched, until = f"s3://{self._bucket.name}/{self._key.rpartition('/')[0]}", "", 0.0
        while True:
            found = self._bucket.get(self._key)
            if found and (holder := _holder(found)):
                meta, token = found[1], holder["token"]
                if _has_died_here(token):
                    until = 0
                elif meta.etag != watched:
                    if watched and not waits:
                        raise BusyError(
                            f"{folder} is in use by {holder.get('owner')}. Wait for it, stop it, "
                            "or use another folder"
                        )
                    age = time.time() - meta.modified
                    left = min(max(LEASE_SECONDS - age, LEASE_SECONDS / 2), LEASE_SECONDS)
                    watched, until = meta.etag, time.monotonic() + left * (age < _SKEW_SECONDS)
                    if not waits and age < _SKEW_SECONDS:
                        _log.warning(
                            "%s is held by %s. Waiting up to %.0f s to see whether that is alive.",
                            *(folder, holder.get("owner"), left),
                        )
                if time.monotonic() < until:
                    time.sleep(LEASE_SECONDS / 100)
                    continue
            if etag := self._bucket.swap(self._key, self._text(), found[1].etag if found else None):
                self._etag = etag
                if (before := _holder(found)) and _has_died_here(before["token"]):
                    shutil.rmtree(_home(before["token"]), ignore_errors=True)
                return

    def _renew(self, over: threading.Event) -> None:
        while not over.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(StoreError):  # After an outage it may well still be ours.
                if etag := self._bucket.swap(self._key, self._text(), self._etag):
                    self._etag = etag
                elif (found := self._bucket.get(self._key)) and _holder(found).get(
                    "token"
                ) == self.claim.token:
                    self._etag = found[1].etag  # A write of ours arrived after it was given up.
                else:
                    self.is_lost = True
                    return


def refuse_without_conditional_writes(bucket: Bucket, key: str) -> None:
    """Some stores take the headers and ignore them. `key` is free to be written and deleted."""
    first = bucket.swap(key, b"1", None)
    second = first and bucket.swap(key, b"2", first)
    is_sound = second and not (bucket.swap(key, b"3", None) or bucket.swap(key, b"4", first))
    bucket.delete([key], lambda: None)
    if not is_sound:
        raise InputError(
            f"s3://{bucket.name} does not honour conditional writes (If-Match and If-None-Match), "
            "without which two processes could both own a run. Upgrade the store, or use another"
        )
