"""The deployments' flows and the page of a flow run, without a browser."""

import json
import re
from pathlib import Path

import pytest
from prefect import flow, get_client, tags
from prefect.utilities.names import generate_slug
from runs import GROUPS, IN_PROCESS, SMALL, metrics, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import text_config

import rllib_lite
from rllib_lite.errors import InputError
from rllib_lite.flows import deployments, run_training, train
from rllib_lite.hosting.messages import in_a_forms_words
from rllib_lite.hosting.pages.page import Page
from rllib_lite.hosting.pages.ranking import stored_entries
from rllib_lite.hosting.run_names import find_run, is_made_up
from rllib_lite.reports import markdown
from rllib_lite.reports.html.comparison import write_report

pytestmark = pytest.mark.usefixtures("prefect")
HOSTILE = "```</pre><img src=x onerror=alert(1)>[a](b)"


@pytest.fixture(autouse=True)
def runs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RLLIB_LITE_RUNS_DIR", str(tmp_path / "runs"))
    return tmp_path / "runs"


def latest(client):
    return client.read_artifacts(sort="CREATED_DESC", limit=30)


def artifacts_of(state):
    with get_client(sync_client=True) as client:
        artifacts = latest(client)
    return {
        artifact.key: artifact.data
        for artifact in artifacts
        if artifact.flow_run_id == state.state_details.flow_run_id
    }


def test_a_form_trains_and_its_page_is_filled(runs_folder):
    overrides = [*SMALL[1:], *GROUPS, *IN_PROCESS, " ", None]
    state = deployments.train(
        "cartpole-grpo", "", "mine", 3, 7, "cpu", overrides, return_state=True
    )
    assert state.result()["run_dir"] == str(runs_folder / "mine")
    assert "seed: 7" in (runs_folder / "mine/config.yaml").read_text()
    artifacts = artifacts_of(state)
    assert artifacts["progress"] == 100
    assert artifacts["learning-curve"].startswith(
        "![Return against steps](data:image/png;base64,iVBOR"
    )
    assert [row["kept"] for row in json.loads(artifacts["groups"])] == [
        line["groups_kept"] for line in metrics(runs_folder / "mine")
    ]
    assert markdown.plain(runs_folder / "mine") in artifacts["summary"]
    scored = deployments.evaluate("mine", 2, return_state=True)
    assert "| episodes | 2 |" in artifacts_of(scored)["evaluation"]
    assert deployments.evaluate(episodes=2)["results"] == scored.result()["results"]


@pytest.mark.parametrize(
    ("deployment", "fields", "message"),
    [
        ("train", {"iterations": -1}, "iterations is -1; give 0 or more"),
        ("train", {"overrides": ["sed=1"]}, "Did you mean seed?"),
        ("train", {"overrides": ["name=../up"]}, "use up to 80 letters"),
        ("train", {"config_path": "lost.yaml"}, "neither a recipe nor a file"),
        ("train", {"name": "../up"}, "name a folder inside"),
        ("train", {"name": "/tmp/up"}, "name a folder inside"),
        ("train", {"name": "link/up"}, "a link that leaves"),
        ("evaluate", {"name": "a/../.."}, "name a folder inside"),
        ("retrain", {"name": ".."}, "name a folder inside"),
        ("sweep", {"name": "~"}, "name a folder inside"),
    ],
)
def test_a_bad_value_fails_the_flow_run_with_our_message(runs_folder, deployment, fields, message):
    runs_folder.mkdir()
    (runs_folder / "link").symlink_to(runs_folder.parent)
    state = getattr(deployments, deployment)(**fields, return_state=True)
    assert state.is_failed()
    assert message in state.message
    assert [path.name for path in runs_folder.parent.iterdir()] == ["runs"]


def test_advice_for_a_form_names_no_flag(runs_folder):
    advice = f"give another --run-dir and --from {runs_folder}/a/champion, not --from-here"
    assert (
        in_a_forms_words(advice) == "give another `name` and `from_run` a/champion, not --from-here"
    )
    package = Path(rllib_lite.__file__).parent
    only_of_commands = {"--port", "--dry-run", "--adapter", "--force", "--checkpoint", "--policy"}
    only_of_commands |= {
        "--dtype",
        "--enable-lora",
        "--max-lora-rank",
        "--max-loras",
        "--max-model-len",
        "--host",
        "--gpu-memory-utilization",
        "--logprobs-mode",
        "--served-model-name",
    }
    for path in package.rglob("*.py"):
        if path.parent.name != "cli" and path.name != "transcripts.py":  # No form has those.
            flags = re.findall(r"(?<=[ (`\"])--[a-z][a-z-]+", in_a_forms_words(path.read_text()))
            assert set(flags) <= only_of_commands or path.name == "messages.py", path


def test_only_a_name_that_prefect_drew_is_replaced():
    assert all(is_made_up(generate_slug(2)) for _ in range(500))
    assert is_made_up("Rustic-Goose")
    assert not any(map(is_made_up, ["my-run", "first", "Small-test", "Tuesday try", "lr-sweep"]))


def test_a_typed_name_that_looks_drawn_still_finds_its_run(runs_folder):
    named = deployments.train.with_options(flow_run_name="fast-cheetah")
    named(name="mine", iterations=1, overrides=[*SMALL[1:], *IN_PROCESS])
    assert deployments.evaluate("fast-cheetah", 2)["results"].startswith(f"{runs_folder}/mine")


def submit(run_name, **fields):
    named = deployments.train.with_options(flow_run_name=run_name)
    return named(overrides=[*SMALL[1:], *IN_PROCESS], **fields)


@pytest.mark.parametrize("name", ["", pytest.param("shared", marks=pytest.mark.slow)])
def test_a_second_submit_leaves_the_result_of_the_first(name):
    first = submit(f"First{name}", name=name, iterations=1)
    second = submit(f"Second{name}", name=name, iterations=5)
    assert (first["run_dir"] == second["run_dir"]) == bool(name)
    scored = deployments.evaluate(f"First{name}", 3)
    assert (scored["iteration"], scored["mean_return"]) == (1, first["eval_return"])
    assert deployments.evaluate(f"Second{name}", 1, checkpoint="first")["iteration"] == 0


@pytest.mark.slow
def test_a_name_that_fits_several_runs_is_refused_and_a_mistyped_one_gets_the_nearest():
    submit("Twins", name="left", iterations=1)
    submit("Twins", name="right", iterations=1)
    submit("left", name="other", iterations=1)

    def refusal(name):
        return deployments.evaluate(name, return_state=True).message

    assert "fits 2 runs; give one of left/, right/" in refusal("Twins")
    assert "fits 2 runs; give one of left/, other/" in refusal("left")
    assert "Did you mean 'Twins'?" in refusal("twin s")
    assert find_run("left/", "name").run_dir.name == "left"
    submit("Twins", name="left", iterations=2)
    assert "one of left/checkpoints/000001/, left/, right/" in refusal("Twins")
    assert deployments.evaluate("left/checkpoints/000001/", 1)["iteration"] == 1


def test_a_second_submit_of_a_finished_run_says_that_nothing_was_trained(caplog):
    overrides = [*SMALL[1:], *IN_PROCESS]
    first, again = (
        deployments.train(name="a", iterations=1, overrides=overrides, return_state=True)
        for _ in range(2)
    )
    assert again.message.startswith("Nothing was trained")
    assert first.message in again.message
    assert first.result() == again.result()
    assert caplog.messages[-1] == again.message
    assert not re.search("Finished in state|Cache key", caplog.text)


def test_a_copy_of_a_flow_run_does_not_keep_its_outcome():
    def tags_of(state):
        with get_client(sync_client=True) as client:
            return client.read_flow_run(state.state_details.flow_run_id).tags

    with tags("nightly"):
        first = submit("Original", iterations=1, return_state=True)
    with tags(*tags_of(first)):
        refused = submit("Copy", iterations=-1, return_state=True)
    assert (len(tags_of(first)), tags_of(refused)) == (3, ["nightly"])


@pytest.mark.slow
def test_a_flow_of_the_users_own_keeps_prefects_log_and_a_summary_for_each_run(tmp_path, caplog):
    @flow
    def two_runs():
        return [run_training(small("iterations=1"), tmp_path / name)["iteration"] for name in "ab"]

    assert two_runs() == [1, 1]
    assert caplog.messages[-1] == "Finished in state Completed()"
    with get_client(sync_client=True) as client:
        summaries = {str(artifact.id): artifact.data for artifact in latest(client)}
        entries = {entry["run_dir"]: entry for entry in stored_entries(client).values()}
    for run_dir in (str(tmp_path / name) for name in "ab"):
        assert f"rllib-lite export {run_dir} " in summaries[entries[run_dir]["summary_id"]]


def test_every_field_is_described_and_shows_its_default():
    for deployment in deployments.ALL:
        for field in deployment.parameters.properties.values():
            assert {"description", "default", "type"} <= field.keys()
    fields = deployments.retrain.parameters.properties
    assert fields["from_champion"]["description"].endswith("weights. Default: on.")
    assert fields["keep_runs"]["description"].endswith(" Default: 0.")
    recipes = set(deployments.train.parameters.properties["recipe"]["enum"])
    assert {"cartpole-grpo", "tictactoe-self-play", "speaker-listener-mappo"} <= recipes


def test_a_models_text_stays_text_on_the_page_and_in_the_report(tmp_path, tiny):
    changes = (*IN_PROCESS, "iterations=1", "evaluation.final_episodes=1")
    config = text_config(tiny(), *changes, f"env.kwargs.obs={json.dumps(HOSTILE)}")
    transcripts = artifacts_of(train(config, tmp_path / "run", return_state=True))["transcripts"]
    outside = transcripts.split("````")[::2]
    assert (HOSTILE in transcripts, "<" in "".join(outside)) == (True, False)
    write_report([tmp_path / "run"], tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert ("&lt;img src=x" in html, "<img src=x" in html) == (True, False)
    assert markdown.table(["a"], [["x|*y*\n<z>"]]).endswith(r"| x\|\*y\* \<z\> |")


def test_a_page_that_cannot_be_written_costs_no_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Page, "show", lambda *_: 1 / 0)
    assert train(small("iterations=1"), tmp_path)["status"] == "finished"
    assert "artifacts could not be updated" in caplog.text


class Broken:
    def __init__(self, run_dir):
        pass

    def log(self, metrics, step):
        raise OSError("no network")


def test_loggers_get_every_iteration_and_cannot_fail_a_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("toy_envs.Broken", Broken, raising=False)
    train(small("iterations=2", "loggers=tensorboard"), tmp_path)
    train(small("iterations=4", "loggers=['toy_envs:Broken', tensorboard]"), tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("entropy")
    assert [(event.step, event.value) for event in events] == [
        (line["env_steps"], pytest.approx(line["entropy"])) for line in metrics(tmp_path)
    ]
    assert caplog.text.count("goes on without it") == 1
    with pytest.raises(InputError, match="Did you mean tensorboard"):
        small("loggers=[tensorbord]")
