"""Each of these fails if Ray changes under one of the protections in `cluster/connecting.py`."""

import json
import subprocess
import sys

import pytest

from rllib_lite.cluster import attached
from rllib_lite.errors import ClusterError

SCRIPT = """
import json, os, signal, time
import ray  # Before us, so that it has read its switches already.
from ray._private import ray_constants
from rllib_lite.cluster import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.errors import ClusterError
from toy_workers import Plain

def handler(*_): pass
signal.signal(signal.SIGTERM, handler)
EMBEDDED.start(cpus=1, gpus=0)
with RayWorkerGroup(RayResourcePool([1]), RayClassWithInitArgs(Plain)) as group:
    facts = {
        "address": ray.get_runtime_context().gcs_address,
        "handler": signal.getsignal(signal.SIGTERM) is handler,
        "homes": [os.environ["HOME"], *group.execute_all_sync("getenv", "HOME")],
        "uv": ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV,
    }
    os.kill(group.execute_rank_zero_sync("pid"), signal.SIGKILL)
    try:
        group.execute_all_sync("pid")
    except ClusterError:
        time.sleep(1)
print(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def ended():
    return subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )


@pytest.fixture
def facts(ended):
    return json.loads(ended.stdout.splitlines()[-1])


def test_ray_stays_on_loopback_though_it_was_imported_first(facts):
    assert facts["address"].startswith("127.0.0.1:")


def test_the_callers_sigterm_handler_stays(facts):
    assert facts["handler"]


def test_workers_have_the_users_home(facts):
    assert len(set(facts["homes"])) == 1


def test_the_switch_for_uv_is_still_there_and_is_put_back(facts):
    assert facts["uv"] is True


def test_a_lost_worker_prints_no_page(ended):
    assert (ended.stderr, len(ended.stdout.splitlines())) == ("", 1)


def test_a_client_server_that_fails_to_start_is_worth_another_try(monkeypatch):
    def init(*arguments, **options):
        raise ConnectionAbortedError("RuntimeError: Starting Ray client server failed. See ...")

    monkeypatch.setattr(attached, "init", init)
    with pytest.raises(ClusterError):
        attached.AttachedRay("auto").connect()
