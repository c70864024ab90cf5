"""Requests to an S3 bucket: their credentials, their retries, and what a refusal means."""

import functools
import hashlib
import logging
import os
import random
import re
import shutil
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rllib_lite.errors import InputError, StoreError
from rllib_lite.import_strings import require_extra

_log = logging.getLogger(__name__)
T = TypeVar("T")
OUTAGE_VARIABLE = "RLLIB_LITE_OUTAGE_SECONDS"
_OUTAGE_SECONDS, _FIRST_CONTACT_SECONDS, _REQUEST_SECONDS = 900, 4, 10
_SLOWEST_BYTES_PER_SECOND = 2**18
_LEAST_PART, _MOST_PARTS, _PARTS_AT_ONCE = 2**23, 9000, 4
_DIGEST = "sha256"
"""A key of an object's metadata. It tells our own write from another's, and spares downloads."""
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_ADVICE = {
    403: "Check the AWS_* credentials, and their rights to list, get, put and delete there",
    404: "Create the bucket, or check its name",
    501: "The store must have conditional writes",
}


class Meta(NamedTuple):
    size: int
    etag: str
    modified: float
    digest: str | None


class _Conflict(Exception):
    """A conditional write found another version."""


class Bucket:
    """Any request may fail after it has had its effect, so each is safe to repeat."""

    def __init__(self, name: str) -> None:
        require_extra("s3", "obstore")
        self.name, self.is_known = name, False
        """Whether it has answered before. If not, silence is more likely a wrong address."""
        self._is_given_up = False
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
        """In parts, which nobody sees before the last request."""
        import obstore

        part = max(_LEAST_PART, path.stat().st_size // _MOST_PARTS)

        def write(_: object) -> None:
            store = _store(self.name, part * _PARTS_AT_ONCE, retries=3)
            writer = obstore.open_writer(
                store,
                key,
                attributes={_DIGEST: digest},
                buffer_size=part,
                max_concurrency=_PARTS_AT_ONCE,
            )
            with path.open("rb") as file:
                shutil.copyfileobj(file, writer, part)
            allowed()
            writer.close()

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
        """None if there is no such object."""
        from obstore import exceptions

        started, pause, is_told = time.monotonic(), 0.05, False
        while True:
            store = _store(self.name, size)
            try:
                result = call(store)
                self.is_known, self._is_given_up = True, False
                return result
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                raise _Conflict from None
            except (exceptions.BaseError, FileNotFoundError) as error:
                status, cause = _cause(error)
                if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in cause:
                    self.is_known = True
                    return None
            where, waited = f"s3://{self.name}/{key}", time.monotonic() - started
            kind = StoreError if self.is_known else InputError
            if (
                status
                and status not in (408, 409, 429)
                and (status < 500 or status == 501)
                and "Timeout" not in cause
            ):
                advice = _ADVICE.get(
                    status, "Check AWS_REGION, AWS_ENDPOINT_URL and the credentials"
                )
                raise (InputError if status == 501 else kind)(
                    f"the store refuses {where} ({cause}). {advice}"
                )
            patience = _outage_seconds() if self.is_known else _FIRST_CONTACT_SECONDS
            if self._is_given_up or waited > patience:
                self._is_given_up = self.is_known
                raise kind(
                    f"the store has not answered for {where} in {waited:.0f} s ({cause}). Nothing "
                    "is damaged. Check AWS_ENDPOINT_URL and the network, and run the same command"
                )
            if waited > _REQUEST_SECONDS and not is_told:
                _log.warning(
                    "The store does not answer for %s (%s), and is waited for.", where, cause
                )
                is_told = True
            time.sleep((pause := min(2 * pause, 4)) * random.SystemRandom().uniform(0.5, 1))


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


def _store(bucket: str, size: int, retries: int = 0) -> Any:
    """Retries are ours as a rule, since each must ask for the lease again."""
    extra_seconds = 2 ** (size // _SLOWEST_BYTES_PER_SECOND).bit_length()
    settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _client(bucket, _REQUEST_SECONDS + extra_seconds, retries, settings, os.getpid())


@functools.lru_cache(maxsize=32)
def _client(
    bucket: str, seconds: int, retries: int, settings: tuple[tuple[str, str], ...], pid: int
) -> Any:
    from obstore import exceptions
    from obstore.store import S3Store

    given = {name: value.lower() for name, value in settings if value}
    is_chosen = given.get("AWS_EC2_METADATA_DISABLED") == "false"
    is_public = given.get("AWS_SKIP_SIGNATURE") in ("true", "1")
    # With none of these, obstore would ask the cloud's metadata address.
    if not (is_chosen or is_public or any(given.keys() >= {*own} for own in _CREDENTIALS)):
        raise InputError(
            f"s3://{bucket} needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
            "For a profile, `aws configure export-credentials` prints them. To take "
            "an EC2 instance's role from its metadata address, set AWS_EC2_METADATA_DISABLED=false"
        )
    endpoints = [value for name, value in given.items() if name.startswith("AWS_ENDPOINT")]
    if not all(re.match(r"https?://[\w\[][^\s@]*$", own) for own in endpoints):
        raise InputError("AWS_ENDPOINT_URL is no address; give one such as https://s3.example.com")
    options: Any = {
        "allow_http": any(own.startswith("http://") for own in endpoints),
        "timeout": timedelta(seconds=seconds),
    }
    try:
        return S3Store(bucket, client_options=options, retry_config={"max_retries": retries})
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
