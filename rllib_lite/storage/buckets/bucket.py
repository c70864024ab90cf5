"""Requests to an S3 bucket, through obstore: their timeouts, their retries and their errors.

All retries are made here and none by obstore, so that a write can check the lease before each
attempt. An outage is waited out, and a refusal becomes an error that says what to do.
"""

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
"""The environment variable that overrides `_OUTAGE_SECONDS`."""
_OUTAGE_SECONDS = 900
"""How long a request is retried once the bucket has answered before."""
_FIRST_CONTACT_SECONDS = 4
"""How long a request is retried if the bucket has never answered, as with a wrong address."""
_REQUEST_SECONDS = 10
"""An attempt's timeout, before the time for its bytes. A longer wait gets a warning."""
_FIRST_PAUSE_SECONDS = 0.1
"""The pause between attempts doubles from this, and jitter shortens each by up to a half."""
_LONGEST_PAUSE_SECONDS = 4
_SLOWEST_BYTES_PER_SECOND = 2**18
"""The slowest transfer that the timeouts allow for."""
_LEAST_PART = 2**23
"""The smallest part of a multipart upload, in bytes. S3 takes none below 5 MiB."""
_MOST_PARTS = 9000
"""About how many parts an upload has at most. S3's limit is 10,000."""
_PARTS_AT_ONCE = 4
_KEYS_PER_REQUEST = 1000
"""The most keys that S3 lists or deletes in one request."""
_DIGEST = "sha256"
"""A key of an object's metadata. It tells our own write from another's, and spares downloads."""
_ADVICE: dict[int | None, str] = {
    403: "Check the AWS_* credentials, and their rights to list, get, put and delete there",
    404: "Create the bucket, or check its name",
    501: "The store must have conditional writes",
}
"""What to tell the user about a refusal, by its HTTP status."""
_EXPIRED_ADVICE = (
    "Nothing is damaged. Renew the credentials and run the same command. Those of AWS_PROFILE are "
    "renewed while a run goes on, and those in variables cannot be"
)


class Meta(NamedTuple):
    """What the store says about an object."""

    size: int
    etag: str
    """Names this version of the object in a conditional write."""
    modified: float
    """When the object was written, as Unix time by the store's clock."""
    digest: str | None
    """The SHA-256 from our metadata. None in a listing, or if another tool wrote the object."""


class _Conflict(Exception):
    """A conditional write found another version."""


class _UploadFailed(Exception):
    """A request of a multipart upload failed. Its text is the store's answer."""


class _FailedAttempt(Exception):
    """An attempt failed in a way that may pass. Its text is the cause, which holds no secret."""


class Bucket:
    """The operations on one bucket's objects. Get one from `bucket_named`.

    A request may fail after it has had its effect, so each is safe to repeat. Where a method takes
    `allowed`, that is the check of the lease: it is called in each attempt, and raises to stop it.
    """

    def __init__(self, name: str) -> None:
        require_extra("s3", "obstore")
        self.name = name
        self.is_known = False
        """Whether the bucket has answered before. If not, silence suggests a wrong address."""
        self.is_given_up = False
        """Whether an outage has outlasted our patience. Each request then gets one try."""

    def head(self, key: str) -> Meta | None:
        """The metadata of `key`, or None if there is no such object."""
        return self._request(key, lambda store: _meta(store.get(key, options={"head": True})))

    def get(self, key: str) -> tuple[bytes, Meta] | None:
        """The content and the metadata of `key`, or None if there is no such object."""

        def read(store: Any) -> tuple[bytes, Meta]:
            response = store.get(key)
            meta = _meta(response)
            return bytes(response.bytes()), meta

        return self._request(key, read)

    def download(self, key: str, path: Path, size: int) -> str | None:
        """Stream `key` to `path`. Returns the digest of what came, or None if it is missing.

        `size` is the expected size, which sets the timeout.
        """

        def read(store: Any) -> str:
            digest = hashlib.sha256()
            with path.open("wb") as file:
                for chunk in store.get(key).stream():
                    digest.update(chunk)
                    file.write(chunk)
            return digest.hexdigest()

        return self._request(key, read, size)

    def put(self, key: str, path: Path, digest: str, allowed: Callable[[], None]) -> None:
        """Upload `path`, whose SHA-256 is `digest`, in parts that nobody sees until it completes.

        `allowed` is called after the parts have been handed to obstore, before the upload is
        completed. If any request fails, the next attempt begins the upload again.
        """
        import obstore

        size = path.stat().st_size
        part_size = max(_LEAST_PART, size // _MOST_PARTS)

        def is_there() -> bool:
            meta = self.head(key)
            return meta is not None and meta.size == size and meta.digest == digest

        def write(_: object) -> None:
            # Each request moves only parts, so the timeout goes by those and not by the file.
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
        """Write `content` if `key` still has `etag`, or for None if `key` does not exist.

        Returns the new ETag, or None if the store has another version.
        """
        digest = hashlib.sha256(content).hexdigest()
        mode = {"e_tag": etag} if etag else "create"

        def write(store: Any) -> str:
            return store.put(key, content, attributes={_DIGEST: digest}, mode=mode)["e_tag"]

        try:
            return self._request(key, write, len(content))
        except _Conflict:  # Perhaps with our own write, whose answer was lost.
            current = self.head(key)
            if current and current.digest == digest:
                return current.etag
            return None

    def copy(self, source: str, key: str, size: int, allowed: Callable[[], None]) -> bool:
        """Have the store copy `source`, of `size` bytes, to `key`. False if it is missing."""

        def write(store: Any) -> bool:
            allowed()
            store.copy(source, key)
            return True

        return bool(self._request(key, write, size))

    def delete(self, keys: Sequence[str], allowed: Callable[[], None]) -> None:
        """Delete the objects `keys`, in order and many to a request."""

        def remove(chunk: Sequence[str], store: Any) -> None:
            allowed()
            store.delete(chunk)

        for start in range(0, len(keys), _KEYS_PER_REQUEST):
            chunk = keys[start : start + _KEYS_PER_REQUEST]
            self._request(chunk[0], functools.partial(remove, chunk))

    def listing(self, folder: str, most: int | None = None) -> dict[str, Meta]:
        """The objects at any depth, by their names inside `folder`. `most` limits their number."""

        def read(store: Any) -> list[Any]:
            pages = store.list(folder, chunk_size=most or _KEYS_PER_REQUEST)
            return next(pages, []) if most else pages.collect()

        prefix_length = len(f"{folder}/") if folder else 0
        objects = self._request(folder, read) or []
        listing = {}
        for listed_object in objects:
            name = listed_object["path"][prefix_length:]
            if name:  # Some tools make an object that stands for the folder itself.
                listing[name] = _listed(listed_object)
        return listing

    def children(self, folder: str) -> list[str]:
        """The sorted names of the objects and folders directly inside `folder`."""
        response = self._request(folder, lambda store: store.list_with_delimiter(folder))
        if not response:
            return []
        keys = list(response["common_prefixes"])
        keys += [listed_object["path"] for listed_object in response["objects"]]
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
    """Mark errors of obstore's writer, which are plain `OSError`s like those of the local disk."""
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
    """The HTTP status of `error`, if it has one, and a short cause for messages.

    The cause is never the store's own words, which may repeat a credential.
    """
    text = str(error)
    status_match = re.search(r"status code: (\d{3})|(redirect)", text)
    if status_match:
        status = int(status_match[1] or 301)
        error_code = re.search(r"<Code>(\w+)</Code>", text)
        if error_code:
            return status, f"{status} {error_code[1]}"
        return status, str(status)
    if "AccessDenied" in text:  # A deletion is refused inside an answer that is a success.
        return 403, "AccessDenied"
    if re.search(r"InvalidPath|NotSupported|UnknownConfig", type(error).__name__):
        return 400, type(error).__name__
    if re.search(r"(?i)timed? ?out", text):
        return None, "timed out"
    return None, "no connection"


def _store(bucket: str, size: int) -> Any:
    """An obstore client whose timeout is long enough to move `size` bytes."""
    # Rounded up to a power of two, so that a few cached clients serve all sizes.
    extra_seconds = 2 ** (size // _SLOWEST_BYTES_PER_SECOND).bit_length()
    settings = tuple((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
    return _client(bucket, _REQUEST_SECONDS + extra_seconds, settings, os.getpid())


@functools.lru_cache(maxsize=32)
def _client(bucket: str, seconds: int, settings: tuple[tuple[str, str], ...], pid: int) -> Any:
    """Make an obstore client whose requests time out after `seconds`.

    `settings` are the AWS_* variables. They and `pid` are part of the cache's key, so that changed
    variables and a forked process each get a new client.
    """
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
        "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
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


def _meta(response: Any) -> Meta:
    attributes = {name.lower(): value for name, value in response.attributes.items()}
    return _listed(response.meta, attributes.get(_DIGEST))


@functools.cache
def bucket_named(name: str) -> Bucket:
    """This process's one `Bucket` of that name, which remembers whether it has answered."""
    return Bucket(name)
