import subprocess
import sys

import pytest

from rllib_lite.errors import BusyError
from rllib_lite.storage.lock import hold_lock, is_locked

# How 79646fb takes the lock.
RELEASED = """
import fcntl, sys
with open(sys.argv[1] + "/.lock", "a+b", buffering=0) as file:
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    file.write(b"an older process")
    print(flush=True)
    sys.stdin.read()
"""


def released(folder):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", RELEASED, folder], **pipes)


def test_a_released_process_keeps_us_out_until_it_dies(tmp_path):
    with released(tmp_path) as owner:
        owner.stdout.readline()
        assert is_locked(tmp_path)
        with pytest.raises(BusyError, match="in use by an older process"), hold_lock(tmp_path):
            pass
        owner.kill()
    with hold_lock(tmp_path):
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


def test_we_keep_a_released_process_out(tmp_path):
    with hold_lock(tmp_path), released(tmp_path) as other:
        assert b"BlockingIOError" in other.communicate()[1]
