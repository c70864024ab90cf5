"""Noticing that the embedded Ray has died."""

import subprocess
import sys

import pytest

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
