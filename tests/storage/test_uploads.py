"""A multipart upload with a fault in each of its requests, and credentials that expire."""

import itertools
import json
import os
import sys
from datetime import UTC, datetime, timedelta

import pytest
from stores.objects import client, contents
from stores.servers import SECRET, error

from rllib_lite.errors import InputError, LeaseLostError, StoreError
from rllib_lite.storage import storage_at
from rllib_lite.storage.buckets import bucket as requests
from rllib_lite.storage.buckets import credentials
from rllib_lite.storage.s3 import storage as in_s3

PART_BYTES = 5 * 2**20  # The least that S3 takes.
CONTENT = os.urandom(2 * PART_BYTES + 9)
REQUESTS = {
    "begin": lambda request: request.command == "POST" and "uploads" in request.path,
    "first part": lambda request: "partNumber=1" in request.path,
    "second part": lambda request: "partNumber=2" in request.path,
    "last part": lambda request: "partNumber=3" in request.path,
    "complete": lambda request: request.command == "POST" and "uploadId" in request.path,
}
FAULTS = {
    "NoSuchUpload": lambda forward: error(404, "NoSuchUpload"),
    "SlowDown": lambda forward: error(503, "SlowDown"),
    "RequestTimeout": lambda forward: error(400, "RequestTimeout"),
    "lost answer": lambda forward: forward() and None,
    "done, then NoSuchUpload": lambda forward: forward() and error(404, "NoSuchUpload"),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    requests.bucket_named.cache_clear()
    monkeypatch.setattr(in_s3, "LARGEST_SWAP", 10)
    monkeypatch.setattr(requests, "_LEAST_PART", PART_BYTES)


def failing(request_name, fault, times):
    """Meddles with the first `times` requests of that kind. `seen` counts them."""

    def meddle(request, forward):
        if REQUESTS[request_name](request) and next(meddle.seen) < times:
            return FAULTS[fault](forward)
        return forward()

    meddle.seen = itertools.count()
    return meddle


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("request_name", REQUESTS)
def test_an_upload_outlasts_a_fault_in_any_request(bucket, proxy, request_name, fault):
    storage = storage_at(bucket)
    storage.write("a.bin", b"old")
    meddle = failing(request_name, fault, times=1)
    with proxy.meddling(meddle):
        storage.write("a.bin", CONTENT)
    assert next(meddle.seen) > 0
    assert contents(bucket) == {"a.bin": CONTENT}


@pytest.mark.parametrize("fault", ["NoSuchUpload", "RequestTimeout"])
@pytest.mark.parametrize("request_name", REQUESTS)
def test_an_upload_that_never_succeeds_blames_the_store(
    bucket, proxy, monkeypatch, request_name, fault
):
    monkeypatch.setenv("RLLIB_LITE_OUTAGE_SECONDS", "0.01")
    storage = storage_at(bucket)
    storage.write("a.bin", b"old")
    with (
        proxy.meddling(failing(request_name, fault, times=1000)),
        pytest.raises(StoreError, match=rf"s3://runs/\w+/a.bin .*{fault}") as failure,
    ):
        storage.write("a.bin", CONTENT)
    assert SECRET not in str(failure.value)
    assert contents(bucket) == {"a.bin": b"old"}


def test_an_upload_that_the_store_only_claims_to_have_completed_is_made_again(bucket, proxy):
    claims = [
        (200, {}, b"<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>")
    ]

    def lying(request, forward):
        return claims.pop() if claims and REQUESTS["complete"](request) else forward()

    with proxy.meddling(lying):
        storage_at(bucket).write("a.bin", CONTENT)
    assert (claims, contents(bucket)) == ([], {"a.bin": CONTENT})


@pytest.mark.parametrize("fault", ["SlowDown", "NoSuchUpload"])
def test_an_upload_is_not_completed_by_a_retry_after_a_takeover(bucket, proxy, fault):
    storage = storage_at(bucket)
    completions = []

    def taking_over(request, forward):
        if not REQUESTS["complete"](request):
            return forward()
        completions.append(request.path)
        if len(completions) > 1:
            return forward()
        client(bucket).put(".lock", json.dumps({"version": 1, "token": "0" * 32}).encode())
        return FAULTS[fault](forward)

    with storage.hold():
        storage.write("a.bin", b"old")
        with proxy.meddling(taking_over), pytest.raises(LeaseLostError):
            storage.write("a.bin", CONTENT)
    assert len(completions) == 1
    assert contents(bucket)["a.bin"] == b"old"


@pytest.fixture
def profile(proxy, monkeypatch, tmp_path):
    """The profile `work` is the only source of credentials. Gives a function that writes it."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    # Were it asked for an instance's role, it would ask our own proxy.
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy.variables["AWS_ENDPOINT_URL"])
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")

    def write(*lines):
        where = ["region = us-east-1", f"endpoint_url = {proxy.variables['AWS_ENDPOINT_URL']}"]
        (tmp_path / "config").write_text("\n".join(["[profile work]", *where, *lines]))

    return write


def accepting(tokens, seen):
    """A store that takes only the session `tokens`, and notes in `seen` those that it gets."""

    def check(request, forward):
        token = request.headers["x-amz-security-token"]
        seen.append(token)
        if token not in tokens:
            return error(400, "ExpiredToken")
        return 200, {"etag": '"1"'}, b""

    return check


def test_temporary_credentials_are_renewed_before_they_expire(
    bucket, proxy, profile, monkeypatch, tmp_path
):
    def issue(token):
        expires = datetime.now(UTC) + timedelta(minutes=5)
        issued = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": SECRET}
        issued |= {"SessionToken": token, "Expiration": expires.isoformat()}
        (tmp_path / "issued").write_text(json.dumps(issued))

    monkeypatch.setattr(credentials, "_ASK_AGAIN", timedelta(0))
    profile(f"credential_process = cat {tmp_path / 'issued'}")
    seen = []
    for token in ("first", "second"):
        issue(token)
        with proxy.meddling(accepting({token}, seen)):
            storage_at(bucket).write("a.bin", b"1")
    assert seen == ["first", "second"]


def test_a_profile_that_another_program_rewrites_is_read_again(bucket, proxy, profile):
    seen = []
    for token in ("first", "second"):
        profile(
            "aws_access_key_id = a", "aws_secret_access_key = b1", f"aws_session_token = {token}"
        )
        with proxy.meddling(accepting({token}, seen)):
            storage_at(bucket).write("a.bin", b"1")
    assert seen == ["first", "first", "second"]
    with proxy.meddling(accepting({}, seen)), pytest.raises(StoreError, match="Renew the cred"):
        storage_at(bucket).write("a.bin", b"1")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "needs credentials; set AWS_PROFILE"),
        ([f"credential_process = {sys.executable} -c exit(1)"], "profile work gives no cred"),
    ],
)
def test_a_profile_without_credentials_is_explained_and_asks_nobody(
    bucket, proxy, profile, lines, message
):
    profile(*lines)
    with pytest.raises(InputError, match=message):
        storage_at(bucket).names()
    assert proxy.log == []
