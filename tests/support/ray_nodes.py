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
    def __init__(self):
        super().__init__()
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory("", "rn-", "/tmp", True)))
        # docs/architecture.md explains what keeps Ray from calling out.
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self.client_env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
        self.env = os.environ | self.client_env
        self.env |= {
            "HOME": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.port, self.client_port = free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.started = 0

    def head(self, cpus):
        ports = f"--port={self.port}", f"--ray-client-server-port={self.client_port}"
        node = self._start(
            cpus, "--head", *ports, "--include-dashboard=false", f"--temp-dir={self.home}"
        )
        eventually(lambda: listens(self.client_port))
        return node

    def worker(self, cpus, hiding=None):
        """`hiding` is a folder that this node sees as empty."""
        return self._start(cpus, f"--address={self.address}", hiding=hiding)

    def _start(self, cpus, *options, hiding=None):
        self.started += 1
        command = [RAY, "start", "--block", f"--num-cpus={cpus}", *options]
        command += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        command += ["--dashboard-agent-listen-port=0"]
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
