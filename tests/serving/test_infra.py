"""`make infra`: the files in infra/, each with its own tool."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
from ray_nodes import free_port, kill_tree, listens
from runs import eventually
from served import Api

pytestmark = pytest.mark.slow
INFRA = Path(__file__).parents[2] / "infra"
BIN = Path(sys.executable).parent
SECRETS = {"RAY_AUTH_TOKEN": "a", "POSTGRES_PASSWORD": "b", "PREFECT_PASSWORD": "c"}


def compose(secrets):
    command = ["docker-compose", "-f", INFRA / "compose.yaml", "--env-file", os.devnull]
    return subprocess.run(
        [*command, "--profile", "gpu", "config", "--format", "json"],
        env={"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], **secrets},
        capture_output=True,
        text=True,
    )


def test_the_compose_file_is_valid_and_has_no_default_password():
    done = compose(SECRETS)
    assert not done.returncode, done.stderr
    services = json.loads(done.stdout)["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    for name in SECRETS:
        assert f"{name} is missing a value" in compose(SECRETS | {name: ""}).stderr


def test_the_dockerfile_passes_hadolint():
    # DL3013 wants versions on the command line; ours are in the constraints file.
    subprocess.run([BIN / "hadolint", "--ignore", "DL3013", INFRA / "Dockerfile"], check=True)


@contextlib.contextmanager
def running(*command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        kill_tree(process)


@pytest.fixture
def postgres():
    """The URL of a new database. PostgreSQL refuses to run as root."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        who = {"cwd": folder}
        port = free_port()
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            who["user"] = "nobody"
        subprocess.run(
            ["initdb", "-U", "prefect", "-A", "trust", "-E", "UTF8", "data"], check=True, **who
        )
        with running(
            "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", folder, **who
        ):
            eventually(lambda: listens(port))
            yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"


def test_a_process_worker_completes_a_run_against_postgresql(tmp_path, postgres):
    port = free_port()
    password = "user:secret"
    prefect = BIN / "prefect"
    address = f"http://127.0.0.1:{port}"
    client = os.environ | {
        "PREFECT_HOME": str(tmp_path / "home"),
        "PATH": f"{BIN}:{os.environ['PATH']}",
    }
    server = client | {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": postgres,
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    client |= {"PREFECT_API_URL": f"{address}/api", "PREFECT_API_AUTH_STRING": password}
    client |= {"RLLIB_LITE_PROJECT": str(tmp_path), "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with running(prefect, "server", "start", "--port", str(port), env=server):
        eventually(lambda: listens(port), 120)
        assert httpx.post(f"{address}/api/flows/filter", timeout=60).status_code == 401
        for command in (
            ["work-pool", "create", "rllib-lite", "--type", "process", "--overwrite"],
            ["--no-prompt", "deploy", "--all", "--prefect-file", INFRA / "prefect.yaml"],
        ):
            subprocess.run([prefect, *command], env=client, cwd=tmp_path, check=True)
        api = Api(address, password)
        assert len(api.post("/deployments/filter")) == 5
        flow_run = api.start("train", name="pooled", iterations=3)
        with running(
            prefect, "worker", "start", "--pool", "rllib-lite", "--limit", "1", env=client
        ):
            assert api.ended(flow_run)["type"] == "COMPLETED"
        assert not (tmp_path / "home/prefect.db").exists()
        assert len(list(tmp_path.glob("runs/pooled/rollouts/*.arrow"))) == 3


def test_the_images_pins_have_builds_for_arm64():
    pins = dict(
        line.split("==") for line in (INFRA.parent / "constraints.txt").read_text().splitlines()[1:]
    )
    lacking = []
    for name, version in pins.items():
        listing = httpx.get(
            f"https://pypi.org/simple/{name.lower()}/", follow_redirects=True, timeout=60
        ).text
        tags = r"(none-any|(cp311|abi3|none)-manylinux[\w.]*aarch64)"
        built = rf"-{re.escape(version)}-[\w.-]*{tags}\.whl"
        lacking += [] if re.search(built, listing) else [name]
    assert lacking == ["Box2D"]  # Which the Dockerfile leaves out there.
