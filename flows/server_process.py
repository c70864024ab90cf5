"""The embedded Prefect server's process. Run by path, with a listening socket's descriptor.

It ends when its standard input closes, so it does not outlive a client that was killed.
"""

import contextlib
import fcntl
import functools
import gc
import os
import socket
import sys
import threading
import time
from datetime import timedelta
from typing import Any
from unittest import mock

_GRACE_SECONDS = 3


def main() -> None:
    gc.disable()  # Loading makes millions of objects and next to no garbage.
    migrating, stop = threading.Lock(), [lambda: os._exit(0)]

    def follow_client() -> None:
        os.read(0, 1)
        with migrating:  # Cut short, a migration would leave a broken database.
            stop[-1]()
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    threading.Thread(target=follow_client, daemon=True).start()
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if settings.api.url and "RLLIB_LITE_UNLESS_PROFILE_HAS_SERVER" in os.environ:
        return
    _remember_exported_settings(type(settings))
    if headless := "PREFECT__SERVER_EPHEMERAL" in os.environ:
        _poll_seldom()
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            settings.home.mkdir(parents=True, exist_ok=True)
            with (settings.home / "rllib-lite.lock").open("w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)  # Two that migrate a database at once both fail.
                with migrating, _sqlite_in_this_thread():
                    await super().startup(sockets)
                    stop.append(lambda: setattr(self, "should_exit", True))  # type: ignore[arg-type,return-value]
            gc.freeze()
            gc.enable()
            if headless:
                os.nice(10)  # Recording can wait for a free core; training cannot.

    config = uvicorn.Config(create_app(), log_level="error", lifespan="on")
    Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


def _remember_exported_settings(settings: Any) -> None:
    """Prefect exports the same frozen settings eight times as it starts, at 0.1 s each."""
    export, known = settings.to_environment_variables, dict[Any, tuple[Any, dict[str, str]]]()

    def remembered(self: Any, *args: Any, **options: Any) -> dict[str, str]:
        if (key := (id(self), args, *options.items())) not in known:
            known[key] = self, export(self, *args, **options)  # Kept, so its id stays its own.
        return dict(known[key][1])

    settings.to_environment_variables = remembered


def _poll_seldom() -> None:
    """A server that only records has next to no background jobs, yet looks 14 times a second."""
    import docket

    seldom = dict.fromkeys(
        ("minimum_check_interval", "scheduling_resolution"), timedelta(seconds=2)
    )
    docket.Worker = functools.partial(docket.Worker, **seldom)  # type: ignore[misc,assignment,arg-type]


def _sqlite_in_this_thread() -> contextlib.AbstractContextManager[Any]:
    """A new database takes many thousands of statements, and a thread's answer takes longer."""
    import aiosqlite

    async def execute(self: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return mock.patch.object(aiosqlite.Connection, "_execute", execute, create=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Tearing the interpreter down takes a second more.
