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

# On import, since importing Prefect creates its home folder and reads the profile there.
_HOME = Path(tempfile.mkdtemp(prefix="rllib-lite-"))
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
_USERS = ("PREFECT_", "RAY_ADDRESS", "RLLIB_LITE_")
for _name in [name for name in os.environ if name.startswith(_USERS)]:
    if not _name.startswith(("PREFECT_LOGGING", "PREFECT_SERVER_ANALYTICS")):
        del os.environ[_name]
os.environ["PREFECT_HOME"] = str(_HOME)
os.environ["PREFECT_PROFILES_PATH"] = str(_HOME / "profiles.toml")
os.environ.setdefault("MPLCONFIGDIR", str(_HOME / "matplotlib"))
if "prefect.context" in sys.modules:
    sys.modules["prefect.context"].refresh_global_settings_context()


@pytest.fixture(scope="session")
def _starting_server() -> Iterator[EmbeddedServer]:
    # Spelled out, since a .env or prefect.toml in the project may name a database.
    database = f"sqlite+aiosqlite:///{_HOME / 'prefect.db'}"
    settings = HEADLESS | {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database}
    with EmbeddedServer(settings | {"PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "true"}) as server:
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
    """Both, started side by side."""
