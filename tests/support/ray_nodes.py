"""A real Ray cluster of several nodes on loopback, which outlives the runs that attach to it."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from runs import eventually

RAY = str(Path(sys.executable).with_name("ray"))
# `ray start` will not join a cluster that is kept on loopback, so do as ray.cluster_utils does.
WORKER_NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
sizes = dict(num_cpus=int(sys.argv[2]), object_store_memory=10**8)
node = Node(RayParams(gcs_address=sys.argv[1], **ports, **sizes), head=False)
print("Ray runtime started")
time.sleep(3600)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class RayNodes(contextlib.ExitStack):
    def __init__(self, token=True):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory("", "rn-", "/tmp", True)))
        # docs/architecture.md explains what keeps Ray from calling out.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.client_env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        self.env = os.environ | (self.client_env if token else {"RAY_AUTH_MODE": "disabled"})
        self.env |= {
            "HOME": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.port = free_port()
        self.client_port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.started = 0

    def head(self, cpus):
        options = (
            f"--head --block --num-cpus={cpus} --port={self.port} --temp-dir={self.home} "
            f"--ray-client-server-port={self.client_port} --include-dashboard=false "
            "--object-store-memory=100000000 --min-worker-port=0 --max-worker-port=0"
        )
        node = self._start([RAY, "start", *options.split()])
        eventually(lambda: listens(self.client_port))
        return node

    def worker(self, cpus, hiding=None):
        """`hiding` is a folder that this node sees as empty."""
        return self._start([sys.executable, "-uc", WORKER_NODE, self.address, str(cpus)], hiding)

    def _start(self, command, hiding=None):
        self.started += 1
        if hiding:
            script = f"mount -t tmpfs none {shlex.quote(str(hiding))} && exec {shlex.join(command)}"
            command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
        log = self.home / f"node-{self.started}.log"
        with log.open("w") as file:
            node = subprocess.Popen(command, env=self.env, stdout=file, stderr=file, cwd=self.home)
        self.callback(kill_tree, node)
        eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    @staticmethod
    def runs(node, title):
        children = psutil.Process(node.pid).children(recursive=True)
        return any(title in " ".join(child.cmdline()) for child in children)
