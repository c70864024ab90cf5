import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_package_in_the_tree_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [
        ".".join(Path(folder).relative_to(ROOT).parts)
        for folder, _, files in os.walk(ROOT / "rllib_lite", followlinks=True)
        if "__init__.py" in files
    ]
    assert sorted(listed) == sorted(found)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_beside_the_users_own_flows_and_tasks(tmp_path, source):
    """Installs what is committed. Dependencies are borrowed from this environment."""
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", tmp_path / "clone"], check=True)
        (requirement,) = (tmp_path / "clone/dist").glob("*.whl")
    venv.create(tmp_path / "venv", with_pip=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "--no-deps", requirement], check=True)
    (packages,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert (packages / "rllib_lite/flows/training.py").is_file()
    assert not [*packages.glob("flows*"), *packages.glob("tasks*")]

    (project := tmp_path / "project").joinpath("flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py"):
        (project / name).write_text("raise ImportError('the user has a module of this name')")
    command = [tmp_path / "venv/bin/python", "-m", "rllib_lite", "train", "cartpole-grpo"]
    output = subprocess.check_output([*command, "iterations=3", "--json"], cwd=project)
    assert json.loads(output)["status"] == "finished"
    if source == "wheel":
        run_the_example_project(tmp_path / "venv/bin/python", tmp_path)


def run_the_example_project(python, folder):
    """With an empty home, which must stay so, and a server in the environment that is not there."""
    project = shutil.copytree(ROOT / "examples/thermostat", folder / "thermostat")
    (home := folder / "home").mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "PREFECT_API_URL": "http://127.0.0.1:9"}
    subprocess.run([python, "-m", "pytest", "-q"], cwd=project, env=env, check=True)
    assert not list(home.rglob("*"))
