"""A child process ends with its parent, whatever else the parent has started."""

import os
import signal
import subprocess
import sys
import time

import psutil
from victims import is_alive

PARENT = """
import os, time
from rllib_lite.base.children import start_child

child = start_child("sleeper")
child.connection.recv(1)
fork = os.fork()
if fork:
    print(child.process.pid, fork, flush=True)
time.sleep(60)
"""
SLEEPER = """
import time

def main(connection):
    connection.send(b".")
    time.sleep(60)
"""


def test_a_fork_of_a_killed_parent_does_not_keep_the_child_alive(tmp_path):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        child_id, fork_id = map(int, parent.stdout.readline().split())
        child = psutil.Process(child_id)
        parent.kill()
    try:
        deadline = time.monotonic() + 10
        while is_alive(child) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not is_alive(child)
    finally:
        os.kill(fork_id, signal.SIGKILL)
