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
