"""The embedded Prefect server's process. Run by path, with a listening socket's descriptor.

It ends when its standard input closes, so it does not outlive a client that was killed.
"""

import gc
import os
import socket
import sys
import threading
import time
from typing import Any

from filelock import FileLock

_GRACE_SECONDS = 3
"""How long the server may take to shut down in good order."""


def main() -> None:
    """Serve Prefect's API on the socket whose descriptor is the first argument."""
    gc.disable()  # Loading makes millions of objects and next to no garbage.
    migrating = threading.Lock()
    started_server: Any = None

    def end_with_client() -> None:
        os.read(0, 1)  # Returns when the client closes our input, or dies.
        with migrating:  # Cut short, a migration would leave a broken database.
            if started_server is None:
                os._exit(0)
            started_server.should_exit = True
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=end_with_client, daemon=True).start()
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url and "RLLIB_LITE_UNLESS_PROFILE_HAS_SERVER" in os.environ:
        return
    headless = "RLLIB_LITE_HEADLESS" in os.environ
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            nonlocal started_server
            settings.home.mkdir(parents=True, exist_ok=True)
            # Two that migrate a database at once both fail.
            with FileLock(settings.home / "rllib-lite.lock", preserve_lock_file=True), migrating:
                await super().startup(sockets)
                started_server = self
            gc.freeze()
            gc.enable()
            if headless:
                os.nice(max(10 - os.nice(0), 0))  # Recording can wait for a free core.

    _lock_before_reading()
    app = create_app(ephemeral=headless, final=True)
    listener = socket.socket(fileno=int(sys.argv[1]))
    if not headless:
        from rllib_lite.hosting.own_pages import own_routes

        api_url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        password = os.environ["PREFECT_SERVER_API_AUTH_STRING"]
        app.router.routes[:0] = own_routes(api_url, password)
    config = uvicorn.Config(app, log_level="error", lifespan="on")
    Server(config).run([listener])


def _lock_before_reading() -> None:
    """Have each transaction on SQLite wait for the write lock before it reads.

    Most of Prefect's transactions read first. If anyone commits before their first write, SQLite
    fails them at once, whatever the timeout. The server then answers 503, which a browser does not
    retry.
    """
    from prefect.server.database.configurations import AioSqliteConfiguration
    from prefect.server.database.dependencies import provide_database_interface, set_database_config

    class LockingConfiguration(AioSqliteConfiguration):
        def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
            return super().begin_transaction(session, with_for_update=True)

    configuration = provide_database_interface().database_config
    if isinstance(configuration, AioSqliteConfiguration):
        set_database_config(LockingConfiguration(configuration.connection_url))


if __name__ == "__main__":
    main()
    os._exit(0)  # Tearing the interpreter down takes a second more.
