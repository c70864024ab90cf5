"""The rules of docs/architecture.md that import-linter cannot check."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = {
    str(path.relative_to(ROOT)).removeprefix("rllib_lite/"): path.read_text()
    for folder in ("rllib_lite", "flows", "tasks")
    for path in (ROOT / folder).rglob("*.py")
}


@pytest.mark.parametrize(
    ("question", "allowed"),
    [
        (
            r"config\.language\b|[\"']language[\"']",
            ("workers/agents", "language/", "migrations"),
        ),
        # The policy holds the ensemble, since `load_policy` gives it as `dynamics_model`.
        (
            r"config\.dynamics|[\"']dynamics[\"']",
            ("pipeline/sources/", "policies/policy", "migrations"),
        ),
        (
            r"(if|not|and|or) (self\._?)?config\.offline\b",
            ("pipeline/sources/__init__",),
        ),
        (
            r"(config|requested)\.multi_agent\b",
            ("workers/agents", "pipeline/checks/defaults", "envs/factory", "offline/runs"),
        ),
        (
            r"PPOSettings|\.estimator\b(?! without)",
            ("algorithms/ppo", "algorithms/advantages", "multi_agent/training/", "migrations"),
        ),
        (r"is(instance|subclass)\([^)]*Settings\)|algorithm\.type [=!]=", ()),
        (r"\.is_served\b|\.engine [=!]=", ("language/engine_kinds",)),
        (r"\bVLLMEngine\(|\bTransformersEngine\(", ("language/policy", "language/served_policy")),
        (r"LocalStorage|S3Storage", ("storage/__init__", "storage/local", "storage/s3/storage")),
        # The two jobs write to a path of the user's, and keep a link where there are links.
        (
            r"isinstance\(.*, (Path|Address)\)",
            ("storage/__init__", "storage/places", "jobs/outputs", "jobs/champions"),
        ),
    ],
)
def test_only_a_seam_asks_what_kind_of_run_it_is(question, allowed):
    asking = [name for name, text in SOURCE.items() if re.search(question, text)]
    assert asking
    assert [name for name in asking if not name.startswith(("config/", *allowed))] == []


def test_no_folder_has_more_than_16_python_files():
    folders = ("rllib_lite", "flows", "tasks", "tests", "benchmarks", "examples")
    counts = Counter(path.parent for name in folders for path in (ROOT / name).rglob("*.py"))
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_the_product_mocks_nothing_and_hides_no_argument():
    hiding = [name for name, text in SOURCE.items() if re.search(r"unittest|ContextVar", text)]
    assert hiding == ["envs/text/calls.py"]  # No argument can pass through a user's function.


def test_no_thread_is_traced_or_interrupted_from_outside():
    assert [name for name, text in SOURCE.items() if re.search("settrace|SetAsyncExc", text)] == []


def test_collectors_and_learners_import_neither_ray_nor_prefect():
    script = (
        "import sys, rllib_lite.workers.collector, rllib_lite.workers.learner;"
        "sys.exit(bool({'ray', 'prefect'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_flows_import_no_torch():
    script = "import sys, rllib_lite.flows.deployments; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
