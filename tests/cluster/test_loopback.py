"""An embedded run stays on loopback, as seen from inside a network namespace of its own."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys

import pytest
from runs import COMMAND, SMALL

NAMESPACE = ["unshare", "--map-root-user", "--net"]
pytestmark = pytest.mark.skipif(
    not (shutil.which("unshare") and shutil.which("ip"))
    or subprocess.run([*NAMESPACE, "true"]).returncode != 0,
    reason="needs iproute2 and permission to make a network namespace",
)


def beyond_loopback(command, home):
    """The other addresses that `command` sends to, and those that it listens on."""
    # As on a user's machine: none of the switches that would silence Ray or Prefect is set.
    env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")} | {"HOME": str(home)}
    output = subprocess.check_output(
        [*NAMESPACE, sys.executable, "-m", "wiretap", *command], env=env
    )
    status, *address_lists = json.loads(output)
    assert status == 0
    assert all(address_lists)
    return [
        [a for a in addresses if not ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback]
        for addresses in address_lists
    ]


def test_the_wiretap_sees_what_leaves_loopback(tmp_path):
    script = (
        "import os, socket; server = socket.create_server(('0.0.0.0', 0));"
        "socket.create_connection(('192.0.2.1', server.getsockname()[1]));"
        "os.read(0, 65536); os.read(0, 1); os.read(0, 1)"  # Until the wiretap has looked anew.
    )
    assert beyond_loopback([sys.executable, "-c", script], tmp_path) == [["192.0.2.1"], ["0.0.0.0"]]


def test_an_embedded_run_connects_to_and_listens_on_loopback_only(tmp_path):
    run = ["train", "cartpole-ppo", *SMALL, "learner.workers=2", "--run-dir", tmp_path / "run"]
    assert beyond_loopback([*COMMAND, *run], tmp_path) == [[], []]
    assert {path.name for path in tmp_path.iterdir()} <= {"run", ".prefect", ".cache", ".config"}
