"""Starting and stopping a Prefect server of this process's own, as a child process.

The child runs `server_process.py`. This module imports no Prefect, so a command can launch the
server first, and both processes then load Prefect at the same time.
"""

import contextlib
import http.client
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from rllib_lite.errors import RunError

_START_SECONDS = 180
_SETTINGS = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
    # In batches, recording task runs takes a third of the CPU time that it otherwise would.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
}
HEADLESS = {
    "RLLIB_LITE_HEADLESS": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
}
"""The settings of a server that only records runs."""
_NICENESS = 5
"""How far a loading server gives way. At 10, it would take half a minute on a busy machine."""


def new_password() -> str:
    """A random `user:password`, which is the form that Prefect takes."""
    return f"rllib-lite:{secrets.token_urlsafe(24)}"


class EmbeddedServer(contextlib.ExitStack):
    """A server on loopback, behind a password, on the profile's database. Restarts if it dies.

    It is launched at once, and stopped when the `with` block ends.

    Args:
        settings: Environment variables for the server.
        listener: The listening socket to serve on. By default a free port is taken.
        password: As `user:password`. By default a new one.
    """

    def __init__(
        self,
        settings: Mapping[str, str],
        listener: socket.socket | None = None,
        password: str | None = None,
    ) -> None:
        super().__init__()
        # The socket is ours, so the port cannot be taken and stays the same after a restart.
        self._socket = self.enter_context(listener or socket.create_server(("127.0.0.1", 0)))
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/api"
        self.password = password or new_password()
        secret = {"PREFECT_SERVER_API_AUTH_STRING": self.password}
        self._environment = {**os.environ, **settings, **_SETTINGS, **secret}
        self._closing = threading.Event()
        self._replacing = threading.Lock()
        self._start_is_over = threading.Event()
        self.has_failed = False
        self._process = self._launch()
        self.callback(self._stop)
        threading.Thread(target=self._watch, daemon=True).start()

    def _launch(self) -> subprocess.Popen[bytes]:
        script = Path(__file__).with_name("server_process.py")
        descriptor = self._socket.fileno()
        process = subprocess.Popen(
            # -P keeps the script's folder, and so our module names, off its import path.
            [sys.executable, "-P", str(script), str(descriptor)],
            stdin=subprocess.PIPE,  # The server ends when this closes.
            stdout=self._log,
            stderr=self._log,
            env=self._environment,
            pass_fds=[descriptor],
            process_group=0,  # Ctrl-C must leave it up to record the interruption.
        )
        assert process.stdin is not None
        # A fork that the user's code makes would otherwise keep the server alive.
        os.register_at_fork(after_in_child=process.stdin.close)
        return process

    def has_answered(self) -> bool:
        """Whether `wait_until_ready` would return, or raise, at once."""
        return self._start_is_over.is_set()

    def give_way(self) -> None:
        """Lower the priority of a server that is still loading, for a run that does not wait."""
        with contextlib.suppress(OSError):  # It has ended, or its priority is lower already.
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _NICENESS)

    def wait_until_ready(self) -> None:
        """Wait until the server answers. Raises if it does not start."""
        if self._start_is_over.wait(_START_SECONDS) and not self.has_failed:
            return
        self._process.kill()
        self._log.seek(0)
        log_lines = self._log.read().decode(errors="replace").strip().splitlines()
        tail = "\n".join(log_lines[-5:])
        raise RunError(
            f"the embedded Prefect server did not start:\n{tail}\nIf its database is at fault, "
            "point PREFECT_HOME at another folder: runs do not depend on it"
        )

    def _watch(self) -> None:
        """See the server start, and keep it alive from then on."""
        self.has_failed = not self._comes_up()
        self._start_is_over.set()
        if not self.has_failed:
            self._keep_alive()

    def _comes_up(self) -> bool:
        while self._process.poll() is None:
            connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=1)
            no_answer = contextlib.suppress(OSError, http.client.HTTPException)
            with no_answer, contextlib.closing(connection):
                connection.request("GET", "/api/health")
                if connection.getresponse().status == 200:
                    return True
            if self._closing.wait(0.02):
                break
        return False

    def _keep_alive(self) -> None:
        while not self._closing.wait(1):
            with self._replacing:
                if self._process.poll() is not None and not self._closing.is_set():
                    self._process = self._launch()

    def _stop(self) -> None:
        self._closing.set()
        # A server that is migrating its database ends by itself as soon as it safely can.
        with self._replacing, contextlib.suppress(subprocess.TimeoutExpired):
            assert self._process.stdin is not None
            self._process.stdin.close()
            self._process.wait(timeout=5)


@contextlib.contextmanager
def launched_early() -> Iterator[EmbeddedServer | None]:
    """Launch the server that the next flow may need, before importing Prefect to find out.

    Gives None if PREFECT_API_URL names a server, or if Prefect is imported already. The launched
    server ends by itself if it finds that the profile names one.
    """
    if os.environ.get("PREFECT_API_URL") or "prefect" in sys.modules:
        yield None
        return
    with EmbeddedServer(HEADLESS | {"RLLIB_LITE_UNLESS_PROFILE_HAS_SERVER": "1"}) as server:
        yield server


def may_name_a_server() -> bool:
    """Whether it is worth importing Prefect to see if its settings name one."""
    home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    return bool(os.environ.get("PREFECT_API_URL")) or (home / "profiles.toml").exists()
