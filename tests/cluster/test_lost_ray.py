"""Noticing that the embedded Ray has died, and ending it when its process cannot unwind."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from runs import eventually
from victims import is_alive

SCRIPT = """
import psutil, pytest, ray
from runs import eventually
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.waiting import wait_for
from rllib_lite.errors import ClusterError

EMBEDDED.start(cpus=1, gpus=0)
ready = {"an answer": ray.put(7)}
assert wait_for(ready) == [7]
(gcs,) = (child for child in psutil.Process().children() if child.name() == "gcs_server")
gcs.kill()
eventually(lambda: not EMBEDDED.reachable())
with pytest.raises(ClusterError, match="its gcs_server ended"):
    wait_for(ready)
"""


@pytest.mark.slow
def test_a_lost_ray_is_noticed_though_answers_still_come_at_once():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


LARGE_CALL = """
import psutil, pytest, ray
from runs import eventually
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.cluster.waiting import wait_for
from rllib_lite.errors import ClusterError
from rllib_lite.storage.held import MOST_HELD_BYTES

@ray.remote
class Echo:
    def call(self, content):
        return content

EMBEDDED.start(cpus=1, gpus=0)
actor = Echo.remote()
files = bytes(4 * MOST_HELD_BYTES)
answer = {"an answer": actor.call.remote(files)}
assert wait_for(answer) == [files]
(raylet,) = (child for child in psutil.Process().children() if child.name() == "raylet")
raylet.kill()
eventually(lambda: not EMBEDDED.reachable())
assert ray.get(answer["an answer"]) == files
with pytest.raises(ClusterError, match="its raylet ended"):
    wait_for({"an answer": actor.call.remote(files)})
print("alive")
"""


@pytest.mark.slow
def test_a_call_with_held_files_does_not_end_the_process_that_has_lost_its_raylet():
    ended = subprocess.run([sys.executable, "-c", LARGE_CALL], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "alive\n"), ended.stderr


DEAF_COMMAND = """
import contextlib, time
from rllib_lite.cli.terminal import _stopping_on_signals
from rllib_lite.cluster.embedded import EMBEDDED

with _stopping_on_signals(lambda: None):
    EMBEDDED.start(cpus=1, gpus=0)
    print("started", flush=True)
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(60)
"""


@pytest.mark.slow
def test_a_command_that_is_ended_by_force_leaves_nothing_of_its_ray():
    command = [sys.executable, "-c", DEAF_COMMAND]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        family = psutil.Process(process.pid).children(recursive=True)
        (raylet,) = (child for child in family if child.name() == "raylet")
        rays_folder = Path(raylet.environ()["HOME"])
        process.terminate()
        assert process.wait(30) == 143
    eventually(lambda: not any(map(is_alive, family)), 1)
    assert not rays_folder.exists()
