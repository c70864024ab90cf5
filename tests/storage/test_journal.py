from rllib_lite.migrations import JOURNAL_VERSION
from rllib_lite.storage import storage_at
from rllib_lite.storage.history import read_entries
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.records import line_of


def test_entries_since_an_iteration_are_found_on_both_sides_of_a_rewind(tmp_path):
    entries = [{"kind": "stage", "iteration": number} for number in (9, 10, 11, 2, 100)]
    (tmp_path / JOURNAL).write_bytes(b"".join(map(line_of, entries)))
    assert [e["iteration"] for e in read_entries(storage_at(tmp_path), "stage", since=10)] == [
        10,
        11,
        100,
    ]


def test_whatever_was_written_is_read_and_a_torn_line_is_not(tmp_path):
    entries = [
        {"kind": "run", "version": JOURNAL_VERSION, "from": value}
        for value in ("caf\udce9", float("inf"), 2**70, 0.1)
    ]
    torn = line_of(entries[0])[:-1] + b"\0\n"
    (tmp_path / JOURNAL).write_bytes(torn + b"".join(map(line_of, entries)))
    assert list(read_entries(storage_at(tmp_path), "run")) == entries
