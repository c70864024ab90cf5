import functools
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before Prefect is imported: the tests touch neither the user's profile nor their server.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "RAY_ADDRESS"))]:
    del os.environ[name]
PREFECT_HOME = os.environ["PREFECT_HOME"] = tempfile.mkdtemp(prefix="prefect-")
os.environ["DO_NOT_TRACK"] = "1"
os.environ["RLLIB_LITE_CACHE_DIR"] = f"{PREFECT_HOME}/cache"
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "passive"
HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(
    str(HERE / name) for name in ("support", "support/language", "../examples")
)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection():
    gc.disable()  # Importing makes millions of objects, which no later collection need visit.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    shutil.rmtree(PREFECT_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def prefect():
    """One real Prefect server for all tests. Gives the variables that point a command at it."""
    from prefect.settings import get_current_settings

    from rllib_lite.hosting.server import prefect_server

    with prefect_server():
        api = get_current_settings().api
        yield {
            "PREFECT_API_URL": api.url,
            "PREFECT_API_AUTH_STRING": api.auth_string.get_secret_value(),
        }


@pytest.fixture(scope="module")
def ray_cluster():
    """A real Ray that counts 8 CPUs and 2 GPUs, whatever the machine has."""
    from rllib_lite.cluster.embedded import EMBEDDED

    EMBEDDED.start(cpus=8, gpus=2)
    yield
    EMBEDDED.stop()


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    from stores.servers import s3_server

    with s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch, tmp_path):
    """The address of an empty folder in a bucket, which this process is set up to reach."""
    from stores.servers import BUCKET, variables

    for name, value in (variables(s3_port) | {"RLLIB_LITE_CACHE_DIR": tmp_path / "cache"}).items():
        monkeypatch.setenv(name, str(value))
    return f"s3://{BUCKET}/{os.urandom(4).hex()}"


@pytest.fixture
def proxy(bucket, s3_port, monkeypatch):
    """This process reaches the bucket through it."""
    from stores.servers import Proxy

    with Proxy(s3_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.variables["AWS_ENDPOINT_URL"])
        yield proxy


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random language model of some kind."""
    from tiny_models import save_model

    return functools.cache(lambda kind="llama": save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def digest(tmp_path_factory):
    """The weights that `small()` ends on when nothing disturbs it."""
    from below_flow import train
    from runs import small

    return train(small(), tmp_path_factory.mktemp("undisturbed"))["weights_digest"]


@pytest.fixture
def train_until(monkeypatch):
    """Train, but fail for good in the update of `iteration`."""
    from below_flow import train

    from rllib_lite.algorithms.trainer import Trainer
    from rllib_lite.errors import NonFiniteError

    def run(config, run_dir, iteration):
        update = Trainer.update

        def failing(self, batch, number, stored):
            if number == iteration:
                raise NonFiniteError("stopped by the test")
            return update(self, batch, number, stored)

        with monkeypatch.context() as patch, pytest.raises(NonFiniteError):
            patch.setattr(Trainer, "update", failing)
            train(config, run_dir)

    return run
