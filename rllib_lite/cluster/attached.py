"""A Ray cluster that someone else runs."""

import ipaddress
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from rllib_lite.cluster.connecting import init, is_connected, shutdown
from rllib_lite.errors import ClusterError, InputError
from rllib_lite.user_code.modules import Code, pack

_KNOCK_SECONDS = 5
_CLIENT_SERVER_FAILED = "Starting Ray client server failed"
"""A head starts a process for each client. Now and then that fails, and the next one works."""


class AttachedRay:
    """Only ever disconnects: the cluster goes on."""

    def __init__(self, address: str, code: Code | None = None) -> None:
        self._address, self._code = address, code or {}
        self._was_connected = False

    def connect(self) -> None:
        if is_connected():
            return
        try:
            loopback = self._address != "auto" and self._knock()
            with tempfile.TemporaryDirectory() as folder:
                shipped = {"working_dir": folder} if pack(self._code, Path(folder)) else None
                init(self._address, loopback=loopback, runtime_env=shipped)
        except Exception as error:
            self.release()
            # At first the address is the likely fault. Later it is the cluster, which may return.
            may_pass = self._was_connected or _CLIENT_SERVER_FAILED in str(error)
            kind = ClusterError if may_pass else InputError
            raise kind(
                f"cannot attach to Ray at {self._address}: {str(error).strip()}. Check "
                "cluster.address, that the cluster is up, and its RAY_AUTH_TOKEN if it has one"
            ) from error
        self._was_connected = True

    def _knock(self) -> bool:
        """Whether the head is on loopback. Raises if nothing listens; Ray would try for minutes."""
        parts = urlsplit(self._address if "://" in self._address else f"//{self._address}")
        port = parts.port or (10001 if parts.scheme else 6379)
        with socket.create_connection((parts.hostname, port), _KNOCK_SECONDS) as probe:
            return ipaddress.ip_address(probe.getpeername()[0]).is_loopback

    def release(self) -> None:
        shutdown()
