"""The flow and the command `tune`. The slow tests are run by `make chaos`."""

import json
import signal

import pyarrow.csv
import pytest
from below_flow import train
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from runs import AUTO, SMALL, brief, cli, eventually, offline
from small_tasks.coin_logs import COLUMNS, coin_log
from victims import Victim

from rllib_lite import load_config
from rllib_lite.errors import InputError
from rllib_lite.flows import tune

SEARCH = (
    *("cartpole-ppo", *SMALL, "iterations=90", "algorithm.learning_rate=1e-6"),
    *("--space", "algorithm.learning_rate=log(1e-6, 1e-1)"),
    *("--space", "model.hidden=[[16], [32, 32]]"),
    *("--trials", "12", "--json"),
)


def test_the_flow_runs_each_trial_as_a_subflow(tmp_path, prefect):
    config = brief("small_tasks.hill:Hill", *AUTO, "iterations=3", x=3.0)
    state = tune(config, {"env.kwargs.x": [9.0]}, 2, tmp_path, 2, return_state=True)
    result = state.result()
    assert [trial["status"] for trial in result["trials"]] == ["finished", "stopped"]
    assert "trial 1 is worse than your own settings" in state.message
    assert "Hyperparameter search" in (tmp_path / "report.html").read_text()
    with get_client(sync_client=True) as client:
        children = FlowRunFilter(parent_flow_run_id={"any_": [state.state_details.flow_run_id]})
        subflows = {run.name: run for run in client.read_flow_runs(flow_run_filter=children)}
    assert len(subflows) == 12
    assert "its search stopped it" in subflows["trial 1 x=9.0"].state.message


def test_a_mistyped_argument_of_the_environment_is_refused_before_any_trial(tmp_path, prefect):
    with pytest.raises(InputError, match=r"cannot be made with env\.kwargs"):
        tune(brief("small_tasks.hill:Hill"), {"env.kwargs.xx": "linear(0, 1)"}, 9, tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_command_refuses_a_bad_range_and_leaves_nothing(tmp_path):
    done = cli("tune", "cartpole-ppo", "--space", "algorithm.epochs=log(0, 4)", cwd=tmp_path)
    assert (done.returncode, "must be above 0" in done.stderr) == (2, True)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_search_that_is_killed_or_parallel_ends_like_an_undisturbed_one(tmp_path, prefect):
    def result_in(text, folder):
        return json.loads(text.replace(str(folder), ""))

    def whole(name, *options):
        done = cli("tune", *SEARCH, "--tune-dir", tmp_path / name, *options, env=prefect)
        assert done.returncode == 0, done.stderr
        return result_in(done.stdout, tmp_path / name)

    expected = whole("undisturbed")
    assert expected["confirmed"]["result"] == "better"
    assert "stopped" in {trial["status"] for trial in expected["trials"]}
    assert whole("parallel", "--parallel=2") == expected

    moments = [
        ("trial-000-*/metrics.jsonl", signal.SIGKILL, 1),
        ("trial-003-*/journal.jsonl", signal.SIGKILL, 2),
        ("trial-006-*/metrics.jsonl", signal.SIGINT, 2),
        ("trial-010-*/metrics.jsonl", signal.SIGKILL, 1),
        ("*-seed-2/metrics.jsonl", signal.SIGKILL, 2),
        ("*-seed-5/metrics.jsonl", signal.SIGTERM, 1),
        ("trial-000-*-seed-4/journal.jsonl", signal.SIGKILL, 1),
    ]
    with Victim(tmp_path, (), prefect) as victim:
        command = ["tune", *SEARCH, "--tune-dir", victim.run_dir]
        for pattern, stop, parallel in moments:
            victim.arguments = [*command, f"--parallel={parallel}"]
            victim.start()
            eventually(lambda pattern=pattern: any(victim.run_dir.glob(pattern)), 300, 0.01)
            victim.descendants()
            victim.process.send_signal(stop)
            assert victim.process.wait(15) != 0
            victim.leaves_nothing()
        victim.start()
        assert victim.process.wait(600) == 0, victim.said
        assert "Traceback" not in victim.said
    assert result_in((tmp_path / "out").read_text(), victim.run_dir) == expected

    best = expected["best"]
    alone = train(load_config(tmp_path / "undisturbed/best.yaml"), tmp_path / "alone")
    assert alone["eval_return"] == pytest.approx(expected["trials"][best["trial"]]["score"])


@pytest.mark.slow
def test_a_search_in_a_bucket(bucket, prefect):
    config = brief("small_tasks.hill:Hill", "iterations=3", x=0.0)
    first = tune(config, {"env.kwargs.x": [3.0]}, 2, bucket)
    assert (first["confirmed"]["result"], first["report"]) == ("better", f"{bucket}/report.html")
    again = tune(config, {"env.kwargs.x": [3.0]}, 2, bucket, return_state=True)
    assert (again.result(), again.message[:19]) == (first, "Nothing was trained")
    assert cli("train", first["best"]["config"], "--dry-run").returncode == 0


@pytest.mark.slow
def test_with_no_simulator_a_search_goes_by_the_estimate(tmp_path, prefect):
    pyarrow.csv.write_csv(pyarrow.table(coin_log(300)), tmp_path / "log.csv")
    settings = "algorithm.updates=150", "algorithm.learning_rate=1e-7", "offline.estimate=true"
    config = offline(tmp_path / "log.csv", COLUMNS, *settings)
    result = tune(config, {"algorithm.learning_rate": [5e-3]}, 2, tmp_path / "search")
    assert (result["metric"], result["confirmed"]["result"]) == ("estimated return", "better")
    assert result["best"]["score"] == pytest.approx(12, abs=1.5)
