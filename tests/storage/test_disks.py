"""What a network file system or macOS does differently, as far as it can be staged here."""

import errno
import fcntl

from rllib_lite.storage import local, storage_at


def test_a_file_that_nfs_has_not_heard_of_yet_is_looked_for_again(tmp_path, monkeypatch):
    storage = storage_at(tmp_path)
    file = storage.write("a/b.bin", b"1")
    digest_of = local.digest_of
    errors = [OSError(errno.ESTALE, "Stale file handle")]

    def stale_at_first(path):
        if errors:
            raise errors.pop()
        return digest_of(path)

    monkeypatch.setattr(local, "digest_of", stale_at_first)
    assert (storage.damage(file), errors) == (None, [])


def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: asked.append(command))
    storage_at(tmp_path).append("journal.jsonl", b"1\n", flush=True)
    assert asked == [51]
