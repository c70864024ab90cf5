"""What every `Storage` does."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from stores.objects import client

from rllib_lite.errors import BusyError, DamagedFileError
from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage import file_at, storage_at
from rllib_lite.storage.history import read_entries
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.records import File, line_of
from rllib_lite.storage.s3 import lease, tail
from rllib_lite.storage.s3 import storage as in_s3


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "run"


@pytest.fixture
def storage(root):
    storage = storage_at(root)
    with storage.hold():
        yield storage


def overwrite(root, name, content):
    if isinstance(root, Path):
        (root / name).write_bytes(content)
    else:
        client(root).put(name, content)


def test_what_is_written_is_read_here_and_on_a_worker(storage, root, monkeypatch, tmp_path):
    storage.write("a/b.bin", b"old")
    files = [storage.write("a/b.bin", b"new"), storage.write("c.bin", lambda p: p.write_bytes(b""))]
    monkeypatch.setenv("RLLIB_LITE_CACHE_DIR", str(tmp_path / "elsewhere"))
    worker = pickle.loads(pickle.dumps(storage))
    assert [*worker.each(worker.read, files * 20)] == [b"new", b""] * 20
    assert worker.fetch(files[0]).read_bytes() == b"new"
    assert storage.read(worker.write("a/b.bin", b"theirs")) == b"theirs"
    copy = storage.copy(files[1], "d/e.bin")
    assert worker.read(pickle.loads(pickle.dumps(copy))) == b""
    storage.make_durable([copy])
    assert worker.damage(File(**copy.model_dump())) is None
    assert file_at(f"{root}/c.bin")[1] == files[1]


def test_a_large_file(storage, monkeypatch, tmp_path):
    monkeypatch.setattr(in_s3, "LARGEST_SWAP", 10)
    copy = storage.copy(storage.write("a.bin", bytes(99)), "b.bin")
    monkeypatch.setenv("RLLIB_LITE_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert (storage.damage(copy), storage.read(copy)) == (None, bytes(99))


def test_a_write_that_fails_leaves_what_was_there(storage):
    def failing(path):
        path.write_bytes(b"half")
        raise KeyError

    file = storage.write("a.bin", b"whole")
    with pytest.raises(KeyError):
        storage.write("a.bin", failing)
    assert storage.damage(file) is None


def test_damage_is_found(storage, root, monkeypatch, tmp_path):
    file = storage.write("a.bin", b"12345")
    for content, expected in ((b"12345", None), (b"54321", "its digest"), (b"123", "its digest")):
        overwrite(root, "a.bin", content)
        damage = storage.damage(file)
        assert damage == expected or damage.endswith(expected)
    monkeypatch.setenv("RLLIB_LITE_CACHE_DIR", str(tmp_path / "elsewhere"))
    for method in (storage.read, storage.fetch):
        with pytest.raises(DamagedFileError, match="does not match"):
            method(file)
    storage.remove("a.bin")
    assert storage.damage(file) == f"{root}/a.bin is missing"


def test_names_and_removing(storage):
    for name in ("a/1/x.bin", "a/1/y.bin", "a/10/x.bin", "a/2.bin", "ab/x.bin"):
        storage.write(name, b"12")
    assert (storage.names("a"), storage.names("none")) == (["1", "10", "2.bin"], [])
    assert {"a", "ab", ".lock"} <= set(storage.names())
    assert [(name, size) for name, (size, _) in storage.stats("ab").items()] == [("ab/x.bin", 2)]
    storage.remove("a/1", "a/2.bin", "none")
    assert (storage.names("a"), storage.names("ab")) == (["10"], ["x.bin"])
    assert [path.parent.name for path in storage.root.glob("a*/x.bin")] == ["ab"]


def test_more_names_than_fit_a_page(storage):
    names = [f"{number:04}.bin" for number in range(1100)]
    assert (
        len([*storage.each(lambda name: storage.write(f"a/{name}", b"", flush=False), names)])
        == 1100
    )
    assert (storage.names("a"), len([*storage.root.glob("a/*")])) == (names, 1100)
    storage.remove("a")
    assert storage.names("a") == []


def test_lines_keep_their_order_over_owners_and_a_torn_one_is_passed_over(root, monkeypatch):
    monkeypatch.setattr(tail, "LONGEST_BYTES", 100)
    entries = [{"kind": "stage", "version": JOURNAL_VERSION, "n": number} for number in range(60)]
    for start in (0, 20, 40):
        storage = storage_at(root)
        with storage.hold():
            for entry in entries[start : start + 20]:
                storage.append(JOURNAL, line_of(entry), flush=entry["n"] % 3 == 0)
                storage.append("metrics.jsonl", line_of(entry), flush=False)
            assert [*read_entries(storage, "stage")] == entries[: start + 20]
        overwrite(root, JOURNAL, (storage.root / JOURNAL).read_bytes() + b'{"kind": "stage"}')
    assert [*read_entries(storage_at(root), "stage")] == entries
    assert [*storage_at(root).lines("metrics.jsonl")] == [*map(line_of, entries)]
    assert [*storage_at(root).lines("none")] == []


def test_one_owner_at_a_time(root):
    first = storage_at(root)
    second = storage_at(root)
    assert not first.is_held()
    with first.hold():
        assert (second.is_held(), first.is_lost()) == (True, False)
        with pytest.raises(BusyError, match="is in use by process"), second.hold():
            pass
    assert not second.is_held()
    with second.hold():
        assert first.is_held()


def test_turns_at_a_lock_lose_no_update(storage):
    def count(_):
        with storage.exclusively(".count.lock") as turn:
            turn.write("count", (storage.root / "count").read_bytes() + b".")

    storage.write("count", b"")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(12)))
    assert (storage.root / "count").read_bytes() == b"." * 12


def test_the_workspace_comes_to_be_in_the_run(root):
    for text in "ab":
        storage = storage_at(root)
        with storage.hold():
            folder = storage.workspace() / "loggers"
            folder.mkdir(exist_ok=True)
            (folder / "mine").write_text(text)
            with (folder.parent / "mine.csv").open("a") as file:
                file.write(text)
    assert (storage.root / "loggers/mine").read_bytes() == b"b"
    assert (storage.root / "mine.csv").read_bytes() == b"ab"
