"""The manual's Python examples run, and its links lead somewhere."""

import json
import re
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from below_flow import train
from runs import GROUPS, IN_PROCESS, metrics, small
from small_tasks.games import game_config

from rllib_lite import load_config
from rllib_lite.cluster.manifests import manifest
from rllib_lite.config.yaml_text import parse_yaml
from rllib_lite.envs.order_execution import OrderExecution
from rllib_lite.jobs.exports import export_run
from rllib_lite.language.tools.box import Toolbox
from rllib_lite.language.tools.plain_form import PlainForm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    path = next(one for one in PAGES if one.name == page)
    return "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", path.read_text(), re.DOTALL))


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs a page's examples as one script in `tmp_path`, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        (tmp_path / "example.py").write_text(examples(page))
        # Not runpy, which empties a script's globals while its functions are still needed.
        exec(compile(examples(page), "example.py", "exec"), found := {"__name__": "__main__"})
        return found

    return run


def stored_run(sample, name):
    return shutil.copytree(ROOT / "tests/samples/v1" / sample, Path("runs", name))


def test_every_page_with_an_example_is_run():
    tests = (
        "test_docs.py",
        "cli/test_tutorials.py",
        "programs/with_sdks.py",
        "estimates/test_guide.py",
    )
    source = "".join((ROOT / "tests" / name).read_text() for name in tests)
    assert [p.name for p in PAGES if examples(p.name) and f'"{p.name}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_query_on_rollouts(run_examples, capsys):
    stored_run("groups", "demo")
    run_examples("formats.md")
    assert "'policy_version': 1, 'episode_return_mean'" in capsys.readouterr().out


def test_real_bars_become_orders(run_examples, tmp_path):
    bars = {"symbol": "AAA", "day": [1, 1, 2], "time": [2, 1, 3], "price": [11.0, 10.0, 9.0]}
    table = pa.table({name: list(values) for name, values in bars.items()} | {"volume": [4, 8, 6]})
    pq.write_table(table, tmp_path / "bars.parquet")
    assert run_examples("problems.md")["count"].episodes == 101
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
def test_examples_on_a_stored_run(run_examples, page, sample, name):
    stored_run(sample, name)
    assert run_examples(page).keys() & {"policy", "kept"}


def test_playing_against_a_trained_game(run_examples):
    train(game_config("Stones", "iterations=1"), "runs/stones")
    assert run_examples("multi-agent.md")["taken"] in (1, 2, 3)


def test_the_exported_policy_acts(run_examples):
    export_run(stored_run("recurrent", "mine"), Path("policy.onnx"))
    assert run_examples("export.md")["actions"].tolist() in ([0], [1])


@pytest.mark.slow
def test_the_worker_group(run_examples, ray_cluster):
    assert run_examples("worker-groups.md")["group"].world_size == 2


@pytest.mark.slow
def test_the_readme_trains(run_examples, prefect):
    assert run_examples("README.md")["summary"]["eval_return"] >= 475


@pytest.mark.slow
def test_the_move_from_stable_baselines3(run_examples, prefect):
    summary = run_examples("stable-baselines3.md")["summary"]
    assert (summary["status"], "stop.eval_return" in summary["reason"]) == ("finished", True)


@pytest.fixture
def importable(run_examples, monkeypatch, tmp_path):
    """Makes a page's examples the module `from_the_docs`."""

    def write(page):
        (tmp_path / "from_the_docs.py").write_text(examples(page))
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("from_the_docs", None)


def test_the_logger(importable, capsys):
    importable("comparing.md")
    train(small("iterations=1", "loggers=from_the_docs:Printer"), "run")
    assert capsys.readouterr().out == f"96 {metrics(Path('run'))[0]['entropy']}\n"


def test_the_tool(importable):
    importable("tools.md")
    (schema,) = Toolbox(["from_the_docs:price"], 9).schemas
    described = PlainForm().introduce([schema])[0].splitlines()
    assert all(line in (ROOT / "docs/tools.md").read_text() for line in described)


def test_rollouts_in_a_bucket(run_examples, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    train(small("iterations=2"), bucket)
    assert sorted(run_examples("buckets.md")["returns"](bucket)["policy_version"]) == [0, 1]


def test_the_way_to_a_cluster():
    (section,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/cloud.md").read_text(), re.DOTALL)
    cluster = small(f"cluster={json.dumps(parse_yaml(section, 'the page')['cluster'])}").cluster
    assert manifest(cluster.kuberay, "s3://my-bucket/second", cluster.cpus, 0)["spec"][
        "authOptions"
    ]


def test_the_algorithm(importable):
    importable("algorithms.md")
    page = (ROOT / "docs/algorithms.md").read_text().replace("reinforce:", "from_the_docs:")
    overrides = re.search(r"^rllib-lite train (env\.id=.*)", page, re.MULTILINE)[1].split()
    short = ("iterations=2", "evaluation.every=null", "evaluation.final_episodes=2")
    train(load_config({}, *overrides, *short, *GROUPS, *IN_PROCESS), "run")
    assert all(line["grad_norm"] > 0 for line in metrics(Path("run")))


@pytest.mark.slow
def test_the_flow_of_ones_own_and_its_test(run_examples, prefect, ray_cluster, tmp_path):
    found = run_examples("testing.md")
    found["test_it_trains"](None, tmp_path / "ours")
    assert found["audited_training"](small("iterations=2"), tmp_path / "own")["iteration"] == 2
