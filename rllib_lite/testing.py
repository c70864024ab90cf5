"""pytest fixtures for testing flows. In conftest.py: `pytest_plugins = ["rllib_lite.testing"]`.

From then on the suite's Prefect is a temporary one, whatever the user's profile names.
"""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

import rllib_lite.base.telemetry  # noqa: F401
from rllib_lite.cluster.connecting import environment, is_connected
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.hosting.embedded_server import HEADLESS, EmbeddedServer

__all__ = ["prefect_server", "ray_cluster", "rllib_lite_services"]
_CPUS = 4

_CLEARED_PREFIXES = ("PREFECT_", "RAY_ADDRESS", "RLLIB_LITE_")
"""The environment variables that could lead a test to the user's real servers or folders."""
_SPARED_PREFIXES = ("PREFECT_LOGGING", "PREFECT_SERVER_ANALYTICS")


def _isolate_from_user_settings(home: Path) -> None:
    """Clear the user's variables, and make `home` the home folder of Prefect."""
    for name in list(os.environ):
        if name.startswith(_CLEARED_PREFIXES) and not name.startswith(_SPARED_PREFIXES):
            del os.environ[name]
    os.environ["PREFECT_HOME"] = str(home)
    os.environ["PREFECT_PROFILES_PATH"] = str(home / "profiles.toml")
    os.environ.setdefault("MPLCONFIGDIR", str(home / "matplotlib"))
    if "prefect.context" in sys.modules:  # Prefect has read the user's settings already.
        sys.modules["prefect.context"].refresh_global_settings_context()


# This is done on import, since importing Prefect creates its home folder and reads the profile.
_HOME = Path(tempfile.mkdtemp(prefix="rllib-lite-"))
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
_isolate_from_user_settings(_HOME)


@pytest.fixture(scope="session")
def _starting_server() -> Iterator[EmbeddedServer]:
    """Launch Prefect's server without waiting for it, so that Ray can start meanwhile."""
    settings = HEADLESS | {
        # Spelled out, since a .env or prefect.toml in the project may name a database.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{_HOME / 'prefect.db'}",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "true",
    }
    with EmbeddedServer(settings) as server:
        yield server


@pytest.fixture(scope="session")
def prefect_server(_starting_server: EmbeddedServer) -> Iterator[str]:
    """The address of a real Prefect server, which flows and commands started from here use."""
    from rllib_lite.hosting.server import using

    server = _starting_server
    access = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.password}
    with using(server), environment(access):
        yield server.url


@pytest.fixture(scope="session")
def ray_cluster() -> Iterator[None]:
    """A small real Ray on loopback, unless the suite is connected to one already."""
    if is_connected():
        yield
        return
    EMBEDDED.start(cpus=_CPUS, gpus=0)
    yield
    EMBEDDED.stop()


@pytest.fixture(scope="session")
def rllib_lite_services(
    _starting_server: EmbeddedServer, ray_cluster: None, prefect_server: str
) -> None:
    """A Prefect server and a Ray cluster, which start at the same time."""
