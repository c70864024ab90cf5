"""Requests to an S3 bucket: their credentials, their retries, and what a refusal means."""

import contextlib
import functools
import hashlib
import logging
import os
import random
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rllib_lite.base.import_strings import require_extra
from rllib_lite.errors import InputError, StoreError
from rllib_lite.storage.buckets.credentials import Profile, store_options

if TYPE_CHECKING:
    from tenacity import RetryCallState

_log = logging.getLogger(__name__)
T = TypeVar("T")
OUTAGE_VARIABLE = "RLLIB_LITE_OUTAGE_SECONDS"
_OUTAGE_SECONDS, _FIRST_CONTACT_SECONDS, _REQUEST_SECONDS = 900, 4, 10
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 4
_SLOWEST_BYTES_PER_SECOND = 2**18
_LEAST_PART, _MOST_PARTS, _PARTS_AT_ONCE = 2**23, 9000, 4
_DIGEST = "sha256"
"""A key of an object's metadata. It tells our own write from another's, and spares downloads."""
_ADVICE: dict[int | None, str] = {
    403: "Check the AWS_* credentials, and their rights to list, get, put and delete there",
    404: "Create the bucket, or check its name",
    501: "The store must have conditional writes",
}
_EXPIRED_ADVICE = (
    "Nothing is damaged. Renew the credentials and run the same command. Those of AWS_PROFILE are "
    "renewed while a run goes on, and those in variables cannot be"
)


class Meta(NamedTuple):
    size: int
    etag: str
    modified: float
    digest: str | None


class _Conflict(Exception):
    """A conditional write found another version."""


class _UploadFailed(Exception):
    """A request of a multipart upload failed. Its text is the store's answer."""


class _FailedAttempt(Exception):
    """An attempt failed in a way that may pass. Its text is the cause, which holds no secret."""


class Bucket:
    """Any request may fail after it has had its effect, so each is safe to repeat."""

    def __init__(self, name: str) -> None:
        require_extra("s3", "obstore")
        self.name, self.is_known = name, False
        """Whether it has answered before. If not, silence is more likely a wrong address."""
        self.is_given_up = False
        """Whether an outage has outlasted our patience. Each request then gets one try."""

    def head(self, key: str) -> Meta | None:
        return self._request(key, lambda store: _meta(store.get(key, options={"head": True})))

    def get(self, key: str) -> tuple[bytes, Meta] | None:
        def read(store: Any) -> tuple[bytes, Meta]:
            meta = _meta(found := store.get(key))
            return bytes(found.bytes()), meta

        return self._request(key, read)

    def download(self, key: str, path: Path, size: int) -> str | None:
        """Returns the digest of what came."""

        def read(store: Any) -> str:
            digest = hashlib.sha256()
            with path.open("wb") as file:
                for chunk in store.get(key).stream():
                    digest.update(chunk)
                    file.write(chunk)
            return digest.hexdigest()

        return self._request(key, read, size)

    def put(self, key: str, path: Path, digest: str, allowed: Callable[[], None]) -> None:
        """Upload `path` in parts, which nobody sees before the last request.

        `allowed` raises if the object may no longer be replaced. It is called before that request.
        """
        import obstore

        size = path.stat().st_size
        part_size = max(_LEAST_PART, size // _MOST_PARTS)

        def is_there() -> bool:
            found = self.head(key)
            return found is not None and (found.size, found.digest) == (size, digest)

        def write(_: object) -> None:
            store = _store(self.name, part_size * _PARTS_AT_ONCE)
            writer = obstore.open_writer(
                store,
                key,
                attributes={_DIGEST: digest},
                buffer_size=part_size,
                max_concurrency=_PARTS_AT_ONCE,
            )
            with path.open("rb") as file:
                for part in iter(functools.partial(file.read, part_size), b""):
                    with _uploading():
                        writer.write(part)
            allowed()
            try:
                with _uploading():
                    writer.close()
            except _UploadFailed:
                # S3 answers 404 for a completed upload as for an aborted one.
                if is_there():
                    return
                raise
            if not is_there():
                raise _UploadFailed("the object is not there after its upload")

        self._request(key, write)

    def swap(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Write if `key` has this ETag, or without one if it is absent. Returns the new ETag."""
        digest, mode = hashlib.sha256(content).hexdigest(), {"e_tag": etag} if etag else "create"

        def write(store: Any) -> str:
            return store.put(key, content, attributes={_DIGEST: digest}, mode=mode)["e_tag"]

        try:
            return self._request(key, write, len(content))
        except _Conflict:  # Perhaps with our own write, whose answer was lost.
            now = self.head(key)
            return now.etag if now and now.digest == digest else None

    def copy(self, source: str, key: str, size: int, allowed: Callable[[], None]) -> bool:
        def write(store: Any) -> bool:
            allowed()
            store.copy(source, key)
            return True

        return bool(self._request(key, write, size))

    def delete(self, keys: Sequence[str], allowed: Callable[[], None]) -> None:
        def remove(some: Sequence[str], store: Any) -> None:
            allowed()
            store.delete(some)

        for at in range(0, len(keys), 1000):
            self._request(keys[at], functools.partial(remove, keys[at : at + 1000]))

    def listing(self, folder: str, most: int | None = None) -> dict[str, Meta]:
        """The objects at any depth, by their names inside `folder`."""

        def read(store: Any) -> list[Any]:
            pages = store.list(folder, chunk_size=most or 1000)
            return next(pages, []) if most else pages.collect()

        start = len(folder) + bool(folder)
        found = self._request(folder, read) or []
        return {own["path"][start:]: _listed(own) for own in found if own["path"][start:]}

    def children(self, folder: str) -> list[str]:
        found = self._request(folder, lambda store: store.list_with_delimiter(folder))
        keys = (
            [*found["common_prefixes"], *(own["path"] for own in found["objects"])] if found else []
        )
        return sorted({key.rpartition("/")[2] for key in keys if key != folder})

    def _request(self, key: str, call: Callable[[Any], T], size: int = 0) -> T | None:
        """Return `call(store)`, retrying through an outage, or None if there is no such object.

        `size` is the number of bytes to move, which lengthens the timeout.
        """
        return _Request(self, key, size).send(call)


class _Request:
    """One request to a bucket, with the state that its retries share."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket = bucket
        self._address = f"s3://{bucket.name}/{key}"
        self._size = size
        self._has_warned = False
        self._has_reloaded_credentials = False

    def send(self, call: Callable[[Any], T]) -> T | None:
        """Run the whole of `call` in each attempt, and so also any check of the lease in it."""
        import tenacity  # Late, so that a command which uses no bucket does not load it.

        backoff = tenacity.wait_exponential(_FIRST_PAUSE_SECONDS, max=_LONGEST_PAUSE_SECONDS)

        def jittered_backoff(state: "RetryCallState") -> float:
            # Not the global generator, whose draws belong to the user's seeded code.
            return backoff(state) * random.SystemRandom().uniform(0.5, 1)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_FailedAttempt),
            wait=jittered_backoff,
            stop=self._is_out_of_patience,
            before_sleep=self._warn_of_long_wait,
            retry_error_callback=self._give_up,
        )
        return retrying(self._attempt, call)

    def _attempt(self, call: Callable[[Any], T]) -> T | None:
        """Make the request. Raises `_FailedAttempt` if a later attempt may succeed."""
        from obstore import exceptions

        store = _store(self._bucket.name, self._size)
        try:
            result = call(store)
            self._bucket.is_known = True
            self._bucket.is_given_up = False
            return result
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise _Conflict from None
        except (exceptions.BaseError, FileNotFoundError, _UploadFailed) as error:
            status, cause = _cause(error)
            if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause:
                self._bucket.is_known = True
                return None
            if isinstance(error, _UploadFailed) and status == 404 and "Bucket" not in cause:
                status = None  # The store has dropped the upload, so it is begun again.

        # Errors are raised outside the handler, since obstore's own may quote a credential.
        profile = store.credential_provider
        if isinstance(profile, Profile):
            cause = profile.failure or cause
            if status in (400, 401, 403) and not self._has_reloaded_credentials:
                # Another program may have rewritten the profile, so read it and try again at once.
                self._has_reloaded_credentials = True
                _client.cache_clear()
                return self._attempt(call)
        if _is_final(status, cause):
            raise self._refusal(status, cause)
        raise _FailedAttempt(cause)

    def _refusal(self, status: int | None, cause: str) -> Exception:
        """The error for an answer that no retry would change."""
        advice = _ADVICE.get(status, "Check AWS_REGION, AWS_ENDPOINT_URL and the credentials")
        if "Expired" in cause:
            advice = _EXPIRED_ADVICE
        message = f"the store refuses {self._address} ({cause}). {advice}"
        if self._bucket.is_known and status != 501:
            return StoreError(message)
        return InputError(message)

    def _is_out_of_patience(self, state: "RetryCallState") -> bool:
        patience = _outage_seconds() if self._bucket.is_known else _FIRST_CONTACT_SECONDS
        return self._bucket.is_given_up or _seconds_waited(state) > patience

    def _warn_of_long_wait(self, state: "RetryCallState") -> None:
        if _seconds_waited(state) > _REQUEST_SECONDS and not self._has_warned:
            _log.warning(
                "The store does not answer for %s (%s), and is waited for.",
                self._address,
                _last_cause(state),
            )
            self._has_warned = True

    def _give_up(self, state: "RetryCallState") -> None:
        self._bucket.is_given_up = self._bucket.is_known
        error_type = StoreError if self._bucket.is_known else InputError
        raise error_type(
            f"the store has not answered for {self._address} in {_seconds_waited(state):.0f} s "
            f"({_last_cause(state)}). Nothing is damaged. Check AWS_ENDPOINT_URL and the network, "
            "and run the same command"
        )


def _seconds_waited(state: "RetryCallState") -> float:
    return state.seconds_since_start or 0.0


def _last_cause(state: "RetryCallState") -> str:
    assert state.outcome
    return str(state.outcome.exception())


@contextlib.contextmanager
def _uploading() -> Iterator[None]:
    """obstore's writer raises plain `OSError`s, which would pass for faults of the local disk."""
    try:
        yield
    except OSError as error:
        raise _UploadFailed(str(error)) from None


def _is_final(status: int | None, cause: str) -> bool:
    """Whether the store would give the same answer however long we waited."""
    if status is None or status in (408, 409, 429) or "Timeout" in cause:
        return False
    return status < 500 or status == 501


def _outage_seconds() -> float:
    try:
        return float(os.environ.get(OUTAGE_VARIABLE) or _OUTAGE_SECONDS)
    except ValueError:
        raise InputError(f"{OUTAGE_VARIABLE} is no number; give seconds") from None


def _cause(error: BaseException) -> tuple[int | None, str]:
    """Never the store's own words, which may repeat a credential."""
    text = str(error)
    status = re.search(r"status code: (\d{3})|(redirect)", text)
    code = re.search(r"<Code>(\w+)</Code>", text)
    if status:
        number = int(status[1] or 301)
        return number, f"{number} {code[1]}" if code else str(number)
    if "AccessDenied" in text:  # A deletion is refused inside an answer that is a success.
        return 403, "AccessDenied"
    if re.search(r"InvalidPath|NotSupported|UnknownConfig", type(error).__name__):
        return 400, type(error).__name__
    return None, "timed out" if re.search(r"(?i)timed? ?out", text) else "no connection"


def _store(bucket: str, size: int) -> Any:
    """An obstore client whose timeout is long enough to move `size` bytes."""
    extra_seconds = 2 ** (size // _SLOWEST_BYTES_PER_SECOND).bit_length()
    settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _client(bucket, _REQUEST_SECONDS + extra_seconds, settings, os.getpid())


@functools.lru_cache(maxsize=32)
def _client(bucket: str, seconds: int, settings: tuple[tuple[str, str], ...], pid: int) -> Any:
    from obstore import exceptions
    from obstore.store import S3Store

    variables = {name: value for name, value in settings if value}
    access = store_options(bucket, variables)
    endpoints = [value for name, value in variables.items() if name.startswith("AWS_ENDPOINT")]
    if "endpoint" in access:
        endpoints.append(access["endpoint"])
    endpoints = [endpoint.lower() for endpoint in endpoints]
    if not all(re.match(r"https?://[\w\[][^\s@]*$", endpoint) for endpoint in endpoints):
        raise InputError("AWS_ENDPOINT_URL is no address; give one such as https://s3.example.com")
    options: Any = {
        "allow_http": any(own.startswith("http://") for own in endpoints),
        "timeout": timedelta(seconds=seconds),
    }
    try:
        # obstore must not retry, since it would repeat a write without the check of the lease.
        # A client has one setting for all requests, so that holds for an upload's parts too.
        return S3Store(bucket, client_options=options, retry_config={"max_retries": 0}, **access)
    except exceptions.BaseError as error:
        raise InputError(f"the AWS_* variables cannot be used ({type(error).__name__})") from None


def _listed(meta: Any, digest: str | None = None) -> Meta:
    return Meta(meta["size"], meta["e_tag"], meta["last_modified"].timestamp(), digest)


def _meta(found: Any) -> Meta:
    attributes = {name.lower(): value for name, value in found.attributes.items()}
    return _listed(found.meta, attributes.get(_DIGEST))


@functools.cache
def bucket_named(name: str) -> Bucket:
    return Bucket(name)
