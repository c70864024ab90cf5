"""The manual's Python examples run, and its links lead somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rllib_lite.envs.order_execution import OrderExecution

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (folder / "example.py").write_text("\n".join(blocks))
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_query_on_rollouts(tmp_path):
    shutil.copytree(ROOT / "tests/samples/v1/groups", tmp_path / "runs/demo")
    assert "'policy_version': 1, 'episode_return_mean'" in run_examples("formats.md", tmp_path)


def test_real_bars_become_orders(tmp_path):
    bars = {"symbol": "AAA", "day": [1, 1, 2], "time": [2, 1, 3], "price": [11.0, 10.0, 9.0]}
    table = pa.table({name: list(values) for name, values in bars.items()} | {"volume": [4, 8, 6]})
    pq.write_table(table, tmp_path / "bars.parquet")
    run_examples("problems.md", tmp_path)
    order = pq.read_table(tmp_path / "orders.parquet").to_pylist()[0]
    assert (order["prices"], order["volumes"], order["quantity"]) == ([10, 11], [8, 4], 3)
    OrderExecution().reset(options={"problem": order})


@pytest.mark.parametrize(
    ("page", "sample", "name"),
    [
        ("filters.md", "groups", "demo"),
        ("recurrent.md", "recurrent", "mine"),
        ("dyna.md", "dyna", "model"),
    ],
)
def test_examples_on_a_stored_run(tmp_path, page, sample, name):
    shutil.copytree(ROOT / "tests/samples/v1" / sample, tmp_path / "runs" / name)
    run_examples(page, tmp_path)
