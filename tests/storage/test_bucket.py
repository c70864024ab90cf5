"""What is particular to a bucket: its faults, its lease, its credentials and its cache."""

import contextlib
import itertools
import pickle
import time

import pytest
from below_flow import train
from runs import eventually, metrics, small
from stores.objects import client, contents, download
from stores.servers import SECRET, error

from rllib_lite.errors import InputError, LeaseLostError, StoreError
from rllib_lite.storage import storage_at
from rllib_lite.storage.buckets import bucket as requests
from rllib_lite.storage.history import read_entries
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.places import place
from rllib_lite.storage.records import line_of
from rllib_lite.storage.s3 import cache, lease


@pytest.fixture(autouse=True)
def unknown_buckets():
    requests.bucket_named.cache_clear()


def test_a_run_rides_out_throttling_and_lost_answers(bucket, proxy, digest, tmp_path):
    turns = itertools.count()

    def unreliable(request, forward):
        match next(turns) % 23:
            case 3:
                return error(503, "SlowDown")
            case 8 | 15 | 19:
                forward()
            case 11:
                return None
            case _:
                return forward()

    with proxy.meddling(unreliable):
        assert train(small(), bucket)["weights_digest"] == digest
    lines = metrics(download(bucket, tmp_path / "run"))
    assert [line["iteration"] for line in lines] == list(range(1, 7))
    done = [entry["iteration"] for entry in read_entries(storage_at(bucket), "iteration")]
    assert done == [*range(7)]


def test_a_request_that_hangs_is_made_again(bucket, proxy, monkeypatch):
    monkeypatch.setattr(requests, "_REQUEST_SECONDS", 0)
    waits = iter([30])
    with proxy.meddling(lambda request, forward: time.sleep(next(waits, 0)) or forward()):
        storage_at(bucket).write("a.bin", b"1")
    assert contents(bucket) == {"a.bin": b"1"}


def test_an_outage_that_lasts_is_explained_and_a_line_in_doubt_is_not_doubled(
    bucket, proxy, monkeypatch
):
    monkeypatch.setenv("RLLIB_LITE_OUTAGE_SECONDS", "0.2")
    storage = storage_at(bucket)
    with storage.hold():
        with proxy.meddling(lambda request, forward: forward() and None):
            storage.append(JOURNAL, line_of({"kind": "stage", "n": 1}), flush=False)
            with pytest.raises(StoreError, match=r"has not answered.*Nothing is damaged"):
                storage.append(JOURNAL, line_of({"kind": "status"}), flush=True)
        storage.append(JOURNAL, line_of({"kind": "stage", "n": 2}), flush=True)
    assert [entry["n"] for entry in read_entries(storage, "stage")] == [1, 2]


@pytest.mark.parametrize("has_noticed", [False, True])
def test_an_owner_that_was_frozen_can_change_nothing(bucket, monkeypatch, has_noticed):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.6)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as frozen:
            frozen.setattr(lease.Lease, "_renew", lambda self, over: None)
            old = storage_at(bucket)
            stack.enter_context(old.hold())
        old.append(JOURNAL, line_of({"kind": "stage", "by": "old"}), flush=True)
        file = old.write("a/x.bin", b"old")
        worker = pickle.loads(pickle.dumps(old))
        new = storage_at(bucket)
        stack.enter_context(new.hold())
        if has_noticed:
            old._lease.is_lost = True
        before = contents(bucket)
        for change in (
            lambda: old.append(JOURNAL, line_of({"kind": "stage", "by": "late"}), flush=True),
            lambda: old.write("a/x.bin", b"late"),
            lambda: worker.write("a/x.bin", b"late"),
            lambda: old.remove("a"),
            lambda: old.exclusively(".scratch/turn").__enter__(),
        ):
            with pytest.raises(LeaseLostError, match="taken over by"):
                change()
        assert {
            name: contents(bucket)[name] for name in (JOURNAL, file.path)
        }.items() < before.items()
        assert (old.is_lost(), new.is_lost()) == (True, False)


def test_a_commit_that_is_held_up_on_its_way_comes_too_late(bucket, proxy, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.6)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as frozen:
            frozen.setattr(lease.Lease, "_renew", lambda self, over: None)
            old = storage_at(bucket)
            stack.enter_context(old.hold())
        old.append(JOURNAL, b"", flush=True)
        taken_over = []

        def holding_up(request, forward):
            if b"late" in request.body:
                eventually(lambda: taken_over)
            return forward()

        with proxy.meddling(holding_up):
            old.append(JOURNAL, line_of({"kind": "stage", "by": "late"}), flush=False)
            taken_over.append(stack.enter_context(storage_at(bucket).hold()))
            assert [*read_entries(old, "stage")] == []


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match", None])
def test_a_store_without_conditional_writes_is_refused(bucket, proxy, header):
    def careless(request, forward):
        if not header:
            return error(501, "NotImplemented") if request.command == "PUT" else forward()
        if request.headers[header]:
            answer = forward()
            return (200, {"etag": '"1"'}, b"") if answer[0] == 412 else answer
        return forward()

    with proxy.meddling(careless), pytest.raises(InputError, match="conditional writes"):
        train(small(), bucket)
    assert contents(bucket) == {}


def test_what_keeps_a_bucket_from_being_used_is_named_and_no_secret(bucket, proxy, monkeypatch):
    def refusal(where=bucket):
        requests.bucket_named.cache_clear()
        with pytest.raises(InputError) as caught:
            train(small(), where)
        assert SECRET not in str(caught.value)
        return str(caught.value)

    assert "Create the bucket" in refusal("s3://no-such-bucket/a")
    assert "takes no credentials" in refusal(f"s3://tester:{SECRET}@runs/a")
    assert "give s3://BUCKET/PREFIX" in refusal("gs://runs/a")
    assert "is no s3://BUCKET/PREFIX" in refusal("s3://runs/a/../b")
    with proxy.meddling(lambda request, forward: error(403, "SignatureDoesNotMatch")):
        assert "(403 SignatureDoesNotMatch). Check the AWS_* credentials" in refusal()
    monkeypatch.setattr(requests, "_FIRST_CONTACT_SECONDS", 0.1)
    with proxy.meddling(lambda request, forward: None):
        assert "Check AWS_ENDPOINT_URL" in refusal()


def test_the_metadata_address_is_asked_only_by_choice(bucket, proxy, monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", proxy.variables["AWS_ENDPOINT_URL"])
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match="needs credentials"):
        place(bucket).exists()
    assert proxy.log == []
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    with pytest.raises(InputError):
        place(bucket).exists()
    assert proxy.log[0][1] == "/latest/api/token"


def test_the_cache_is_bounded_and_never_believed(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("RLLIB_LITE_CACHE_GIB", str(50_000 / 2**30))
    monkeypatch.setattr(cache, "IN_USE_SECONDS", 0)
    users_file = tmp_path / "cache/files/notes.txt"
    users_file.parent.mkdir(parents=True)
    users_file.write_bytes(bytes(100_000))
    storage = storage_at(bucket)
    files = [storage.write(f"{n}.bin", bytes([n]) * 10_000) for n in range(20)]
    for n, file in enumerate(files):
        assert storage.read(file) == bytes([n]) * 10_000
        assert len([*(tmp_path / "cache/files").glob("*.bin")]) <= 5
    assert users_file.exists()
    storage.fetch(files[0]).write_bytes(bytes([1]) * 10_000)
    assert storage.read(files[0]) == bytes(10_000)
    client(bucket).delete("0.bin")
    assert storage.damage(files[0]).endswith("is missing")
