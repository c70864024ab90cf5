"""Attaching to a Ray cluster that someone else runs, at the address in `cluster.address`.

The KubeRay provider attaches the same way, once the cluster that it created is ready.
"""

import ipaddress
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from rllib_lite.cluster.connecting import init, is_connected, shutdown
from rllib_lite.errors import ClusterError, InputError
from rllib_lite.user_code.modules import Code, pack

_PROBE_SECONDS = 5
# Ray's default ports, for an address with `ray://` and for one without.
_CLIENT_PORT = 10001
_HEAD_PORT = 6379
_CLIENT_SERVER_FAILED = "Starting Ray client server failed"
"""A head starts a process for each client. Now and then that fails, and the next one works."""


class AttachedRay:
    """The `Provider` of an existing cluster. `code` is the user's modules, to be shipped there."""

    def __init__(self, address: str, code: Code | None = None) -> None:
        self._address = address
        self._code = code or {}
        self._was_connected = False

    def connect(self) -> None:
        """Attach, unless this process is connected already."""
        if is_connected():
            return
        try:
            loopback = self._address != "auto" and self._head_is_on_loopback()
            with tempfile.TemporaryDirectory() as folder:
                has_code = pack(self._code, Path(folder))
                runtime_env = {"working_dir": folder} if has_code else None
                init(self._address, loopback=loopback, runtime_env=runtime_env)
        except Exception as error:
            self.release()
            # At first the address is the likely fault. Later it is the cluster, which may return.
            is_worth_a_retry = self._was_connected or _CLIENT_SERVER_FAILED in str(error)
            error_class = ClusterError if is_worth_a_retry else InputError
            raise error_class(
                f"cannot attach to Ray at {self._address}: {str(error).strip()}. Check "
                "cluster.address, that the cluster is up, and its RAY_AUTH_TOKEN if it has one"
            ) from error
        self._was_connected = True

    def release(self) -> None:
        """Disconnect. The cluster goes on."""
        shutdown()

    def _head_is_on_loopback(self) -> bool:
        """Connect to the head to find out. Raises if nothing listens; Ray would try for minutes."""
        url = urlsplit(self._address if "://" in self._address else f"//{self._address}")
        default_port = _CLIENT_PORT if url.scheme else _HEAD_PORT
        address = (url.hostname, url.port or default_port)
        with socket.create_connection(address, _PROBE_SECONDS) as probe:
            return ipaddress.ip_address(probe.getpeername()[0]).is_loopback
