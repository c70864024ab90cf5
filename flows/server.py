"""Which Prefect server a flow uses: the one the profile names, else an embedded one."""

import contextlib
import fcntl
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
from prefect import get_client
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from rllib_lite.errors import InputError, RunError

_START_SECONDS = 180
_DRAIN_SECONDS = 3
_SERVER_SETTINGS = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "",
    # Recording task runs in batches takes a third of the CPU.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "200",
}


@contextlib.contextmanager
def prefect_server(meanwhile: Callable[[], object] | None = None) -> Iterator[None]:
    """Have a server for the flows called inside. `meanwhile` runs while an embedded one starts."""
    settings = get_current_settings()
    # The waits double from 2 s, so six retries outlast a server that is away for two minutes.
    patience: dict[Any, Any] = {PREFECT_CLIENT_MAX_RETRIES: max(settings.client.max_retries, 6)}
    if settings.api.url:
        _check_reachable(settings.api.url)
        with temporary_settings(patience):
            yield
        return
    with _EmbeddedServer() as server:
        if meanwhile:
            with contextlib.suppress(Exception):  # The task that repeats it has the retries.
                meanwhile()
        server.wait_until_ready()
        access = {PREFECT_API_URL: server.url, PREFECT_API_AUTH_STRING: server.password}
        with temporary_settings(patience | access):
            try:
                yield
            finally:
                # Task runs and logs are sent in the background, and would be lost with the server.
                APILogWorker.drain_all(timeout=_DRAIN_SECONDS)
                EventsWorker.drain_all(timeout=_DRAIN_SECONDS)


def _check_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise InputError(
                f"the Prefect server at {url}, which PREFECT_API_URL or your profile names, does "
                f"not answer ({error}). Start it, or unset that to use an embedded server"
            )


class _EmbeddedServer(contextlib.ExitStack):
    """A server on loopback, behind a password, on the profile's database. Restarts if it dies."""

    def __enter__(self) -> "_EmbeddedServer":
        settings = get_current_settings()
        settings.home.mkdir(parents=True, exist_ok=True)
        # Held until the server is up: two that migrate a new database at once both fail.
        self._starting = self.enter_context((settings.home / "rllib-lite.lock").open("w"))
        fcntl.flock(self._starting, fcntl.LOCK_EX)
        # The socket is ours, so the port cannot be taken and stays the same after a restart.
        self._socket = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._log = self.enter_context(tempfile.TemporaryFile())
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/api"
        self.password = f"rllib-lite:{secrets.token_urlsafe(24)}"
        self._environment = {
            **os.environ,
            **settings.to_environment_variables(exclude_unset=True),
            **_SERVER_SETTINGS,
            "PREFECT_SERVER_API_AUTH_STRING": self.password,
        }
        self._closing, self._replacing = threading.Event(), threading.Lock()
        self._process = self._launch()
        self.callback(self._stop)
        return self

    def _launch(self) -> subprocess.Popen[bytes]:
        script, descriptor = Path(__file__).with_name("server_process.py"), self._socket.fileno()
        return subprocess.Popen(
            # -P keeps the script's folder, and so our module names, off its import path.
            [sys.executable, "-P", str(script), str(descriptor)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=self._environment,
            # With the lock, so that the next client waits for a migration that outlives this one.
            pass_fds=[descriptor, self._starting.fileno()],
            start_new_session=True,  # Ctrl-C must leave it up to record the interruption.
        )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", timeout=1, trust_env=False).raise_for_status()
                fcntl.flock(self._starting, fcntl.LOCK_UN)
                threading.Thread(target=self._keep_alive, daemon=True).start()
                return
            time.sleep(0.05)
        self._process.kill()
        self._log.seek(0)
        said = "\n".join(self._log.read().decode(errors="replace").strip().splitlines()[-5:])
        raise RunError(
            f"the embedded Prefect server did not start:\n{said}\nIf its database is at fault, "
            "point PREFECT_HOME at another folder: runs do not depend on it"
        )

    def _keep_alive(self) -> None:
        while not self._closing.wait(1):
            with self._replacing:
                if self._process.poll() is not None and not self._closing.is_set():
                    self._process = self._launch()

    def _stop(self) -> None:
        self._closing.set()
        # One that is still starting ends by itself as soon as it safely can.
        with self._replacing, contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
