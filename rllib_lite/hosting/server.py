"""Choosing the Prefect server for a flow: the one that the profile names, else an embedded one.

`prefect_server` is for flows that are called directly, and needs no UI. `server_with_ui` is for
`rllib-lite serve`.
"""

import atexit
import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from prefect import get_client
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_CLIENT_MAX_RETRIES,
    get_current_settings,
    temporary_settings,
)

from rllib_lite.errors import InputError
from rllib_lite.hosting.embedded_server import HEADLESS, EmbeddedServer, new_password

_DRAIN_SECONDS = 3
_USUAL_PORT = 4200
_OUR_SERVER = "RLLIB_LITE_SERVER"
"""The variable with the address of our own server. A deployment's process inherits it."""


Meanwhile = Callable[[EmbeddedServer], object]
"""Work to do while an embedded server starts."""


class _KeptServer:
    """The embedded server of this process. It lasts until the exit, for later flows to reuse."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[frozenset[tuple[str, str]], EmbeddedServer] = {}

    def get(self) -> EmbeddedServer:
        """The server for the present settings of Prefect, which is launched if there is none."""
        variables = _settings_as_variables() | HEADLESS
        key = frozenset(variables.items())
        with self._lock:
            if key not in self._servers or self._servers[key].has_failed:
                self._servers[key] = EmbeddedServer(variables)
                atexit.register(self._servers[key].close)
            return self._servers[key]


_KEPT_SERVER = _KeptServer()


@contextlib.contextmanager
def prefect_server(meanwhile: Callable[[], object] | None = None) -> Iterator[None]:
    """Have a server for the flows called inside. `meanwhile` runs while an embedded one starts."""
    with any_server(None, lambda server: meanwhile and meanwhile()):
        yield


@contextlib.contextmanager
def any_server(
    launched: EmbeddedServer | None, meanwhile: Meanwhile | None = None
) -> Iterator[None]:
    """Use the profile's server, else one that the command has `launched`, else this process's."""
    settings = get_current_settings()
    check_named_server()
    with contextlib.ExitStack() as stack:
        stack.enter_context(patience())
        if not settings.api.url:
            server = launched or _KEPT_SERVER.get()
            if meanwhile:
                with contextlib.suppress(Exception):  # The task that repeats it has the retries.
                    meanwhile(server)
            stack.enter_context(using(server))
        yield


def check_named_server() -> None:
    """Refuse a server that the profile names and that does not answer."""
    url = get_current_settings().api.url
    if url and not FlowRunContext.get():
        _check_reachable(url)


def patience() -> contextlib.AbstractContextManager[Any]:
    """Have Prefect's client retry a request at least six times, inside the block.

    The waits double from 2 s, so that outlasts a server that is away for two minutes.
    """
    retries = max(get_current_settings().client.max_retries, 6)
    return temporary_settings({PREFECT_CLIENT_MAX_RETRIES: retries})


@contextlib.contextmanager
def server_with_ui(port: int | None) -> Iterator[tuple[str, Path | None]]:
    """Have a server with a UI. Gives its address and, if it is our own, its password's file.

    With no `port`, our own takes Prefect's usual one, or any free one if that is in use.
    """
    settings = get_current_settings()
    if settings.api.url:
        if port is not None:
            raise InputError(
                f"--port is for a server of our own, but PREFECT_API_URL or your profile names "
                f"{settings.api.url}; leave one of them out"
            )
        _check_reachable(settings.api.url)
        yield settings.ui_url or settings.api.url, None
        return
    ui = {
        "PREFECT_SERVER_UI_ENABLED": "true",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # Prefect would copy its pages into site-packages.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(settings.home / "rllib-lite-ui"),
    }
    password_file = settings.home / "rllib-lite-password"
    password = _stored_password(password_file)
    variables = _settings_as_variables() | ui
    with EmbeddedServer(variables, _listen(port), password) as server, using(server):
        yield server.url.removesuffix("/api"), password_file


def is_our_server() -> bool:
    """Whether the current server's database is one that `rllib-lite serve` shows, with reports."""
    return get_current_settings().api.url == os.environ.get(_OUR_SERVER)


def _settings_as_variables() -> dict[str, str]:
    return get_current_settings().to_environment_variables(exclude_unset=True)


@contextlib.contextmanager
def using(server: EmbeddedServer) -> Iterator[None]:
    """Wait for `server`, and point Prefect's client at it inside the block."""
    server.wait_until_ready()
    access: dict[Any, Any] = {PREFECT_API_URL: server.url, PREFECT_API_AUTH_STRING: server.password}
    os.environ[_OUR_SERVER] = server.url
    with temporary_settings(access):
        try:
            yield
        finally:
            # Task runs and logs are sent in the background, and would be lost with the server.
            # In a thread, since under an event loop, such as Jupyter's, draining does not wait.
            with ThreadPoolExecutor(1) as thread:
                for worker in (APILogWorker, EventsWorker):
                    thread.submit(worker.drain_all, timeout=_DRAIN_SECONDS).result()


def _check_reachable(url: str) -> None:
    with get_client(sync_client=True) as client:
        health_error = client.api_healthcheck()
        if health_error:
            raise InputError(
                f"the Prefect server at {url}, which PREFECT_API_URL or your profile names, does "
                f"not answer ({health_error}). Start it, or unset that to use an embedded server"
            )
        try:
            client.hello()  # The health check needs no password.
        except Exception as error:
            response = getattr(error, "response", None)
            if getattr(response, "status_code", None) == 401:
                raise InputError(
                    f"the Prefect server at {url} wants a password; put it in "
                    "PREFECT_API_AUTH_STRING"
                ) from None


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)
        raise InputError(f"cannot listen on port {port} ({error}); give another --port") from None


def _stored_password(path: Path) -> str:
    """The password in `path`. A new one is stored if there is none, or others could read it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            password = path.read_text().strip()
            is_private = not path.stat().st_mode & 0o077
            if password and is_private:
                return password
            path.unlink()
        password = new_password()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w") as file:
            print(password, file=file)
    except OSError as error:
        raise InputError(
            f"cannot keep the password in {path}: {error.strerror}; set PREFECT_HOME to a folder "
            "of your own"
        ) from None
    return password
