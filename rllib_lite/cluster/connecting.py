"""`ray.init` without its side effects on the calling process and the network.

Every provider connects and disconnects through here, so each workaround for Ray is made once.
"""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from rllib_lite.base.interrupts import MAIN_THREAD, in_main_thread

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and start workers through uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def is_connected() -> bool:
    """Whether this process is connected to a Ray cluster. Does not import Ray."""
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restore the SIGTERM handler after the block.

    Ray's handler calls `sys.exit`. If it did so during the block, the old one gets the signal too.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with MAIN_THREAD.interruptible(SystemExit):
            yield
    except SystemExit as stop:
        if stop.code == signal.SIGTERM and callable(handler):
            handler(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)


def init(address: str, *, loopback: bool, **options: Any) -> None:
    """Connect to `address`, or start a cluster if it is "local".

    `loopback` keeps Ray from listening on other interfaces. `options` go to `ray.init`.
    """
    import ray
    from ray._private import ray_constants, worker

    variables = dict(_QUIET)
    if loopback:
        # Despite its name, this switch keeps Ray on loopback on Linux too.
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Ray reads the switches on import, which the caller may have done long ago.
    constants = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False, "ENABLE_RAY_CLUSTER": not loopback}
    with contextlib.ExitStack() as undo:
        for name, value in constants.items():
            undo.callback(setattr, ray_constants, name, getattr(ray_constants, name))
            setattr(ray_constants, name, value)
        # Ray replaces the handler by which Prefect cancels a flow.
        if in_main_thread():
            undo.enter_context(_keeping_sigterm())
        undo.enter_context(environment(variables))
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
    # Ray would print a page on each lost worker, which the run reports in a line.
    worker._worker_logs_enabled = False


def shutdown() -> None:
    """Disconnect from Ray, which ends a cluster that `init` started."""
    import ray
    from ray._private import worker

    ray.shutdown()
    worker._worker_logs_enabled = True


def forget_token() -> None:
    """Make Ray read its token anew.

    Ray keeps the first token that it sees, and a cluster that is made again has another.
    """
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
