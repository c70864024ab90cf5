"""`make ui`: the forms and the schedules of `serve`, through a real browser."""

import logging
import re
from functools import partial

import httpx
import pytest
from runs import cli, eventually, metrics

from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CANDIDATES

pytestmark = pytest.mark.slow


def test_without_the_password_the_api_answers_401(served):
    url = f"{served.api.address}/api/deployments/filter"
    assert httpx.post(url).status_code == httpx.post(url, auth=("a", "b")).status_code == 401
    assert served.password_file.stat().st_mode & 0o777 == 0o600
    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in httpx.options(url, headers=asking).headers
    sockets = [
        connection for process in served.family() for connection in process.net_connections()
    ]
    assert {connection.laddr.ip for connection in sockets} == {"127.0.0.1"}


def test_the_form_starts_a_run_that_completes_with_its_artifacts(served, ui):
    flow_run = ui.submit("cartpole-grpo", "first", "evaluation.every=5", "", picture="ui-form")
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert metrics(served.folder / "runs/first")[4]["eval_return"]
    assert served.api.flow_run(flow_run)["name"] == "first"

    page = ui.page
    ui.visit(flow_run, "Task%20Runs")
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_role("link", name="release").first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("100%").first.wait_for()
    ui.picture("ui-run")
    ui.look("first artifacts")

    score = History.of(served.folder / "runs/first").summary()["eval_return"]
    cards = ui.cards(flow_run)
    assert f"Final return {score:.5g}" in cards["summary"]
    assert re.search(r"kept [\d,]+ of [\d,]+ groups", cards["groups"])
    assert "dropped" in ui.artifact(flow_run, "groups")
    assert str(served.folder / "runs/first") in ui.artifact(flow_run, "summary")
    ui.artifact(flow_run, "learning-curve")
    page.wait_for_function("document.querySelector('img[alt^=Return]')?.naturalWidth > 0")


@pytest.mark.parametrize(
    ("deployment", "name", "rows", "message"),
    [
        ("train", "bad", ["algorithm.epoch=3"], "Did you mean algorithm.epochs?"),
        ("evaluate", "frist", [], "Did you mean 'first'?"),
        ("retrain", "bad", ["algorithm.epoch=3"], "Did you mean algorithm.epochs?"),
        ("sweep", "bad", [("grid", "seed=[1]"), ("grid", "")], "give the seeds on their own"),
        ("tune", "bad", [("space", "algorithm.epochs=log(0, 4)")], "must be above 0"),
    ],
)
def test_a_refusal_shows_our_message_alone(served, ui, deployment, name, rows, message):
    flow_run = ui.submit(None, name, *rows, deployment=deployment)
    assert served.api.ended(flow_run)["type"] == "FAILED"
    served.wait_until_idle()
    ui.visit(flow_run, "Logs")
    ui.page.get_by_text(message).first.wait_for()
    assert "Traceback" not in ui.text()
    lines = served.api.log_lines(flow_run)
    assert [line for line in lines if line["level"] > logging.INFO] == lines[-1:]
    assert message in lines[-1]["message"]


def test_a_refusal_from_inside_a_task_has_no_traceback_either(served, ui):
    overrides = ["env.id=toy_envs:Scripted", "env.kwargs={at: 5, obs: [0, 0, 0]}"]
    flow_run = served.api.start("train", name="misshapen", overrides=overrides)
    assert "observation_space says" in served.api.ended(flow_run)["message"]
    served.wait_until_idle()
    lines = served.api.log_lines(flow_run)
    assert [line for line in lines if line["level"] >= logging.ERROR] == lines[-1:]
    assert "site-packages/prefect" not in served.api.logs(flow_run)
    assert re.search("Failed after.*observation_space says", ui.cards(flow_run)["summary"])


def test_advice_names_the_forms_fields_and_can_be_followed(served, ui):
    refused = ui.submit("cartpole-grpo", "first", "seed=5", "iterations=1")
    advice = served.api.ended(refused)["message"]
    assert ("another `name`" in advice, "`from_run` first " in advice) == (True, True)
    assert "--" not in advice
    fields = {"from_run": "first", "Run Name": "Monday baseline 2"}
    followed = ui.submit("cartpole-grpo", "second", "seed=5", "iterations=1", fields=fields)
    assert served.api.ended(followed)["type"] == "COMPLETED"
    assert History.of(served.folder / "runs/second").inputs.origin.endswith("runs/first")
    assert served.api.flow_run(followed)["name"] == "Monday baseline 2"

    scored = ui.submit(None, "Monday baseline 2", deployment="evaluate")
    assert served.api.ended(scored)["type"] == "COMPLETED"
    assert "runs/second/evaluations" in ui.artifact(scored, "evaluation")
    mistyped = served.api.ended(ui.submit(None, "monday baseline", deployment="evaluate"))
    assert "Did you mean 'Monday baseline 2'?" in mistyped["message"]
    assert "letters, digits" not in mistyped["message"]

    served.api.ended(served.api.start("train", "Monday baseline 2", name="third", iterations=1))
    ambiguous = served.api.ended(ui.submit(None, "Monday baseline 2", deployment="evaluate"))
    assert "fits 2 runs; give one of second/, third/" in ambiguous["message"]


@pytest.mark.parametrize(
    ("deployment", "default"),
    [("train", "cartpole-ppo"), ("evaluate", "empty"), ("retrain", "nightly"), ("sweep", "[0, 1")],
)
def test_a_schedule_that_is_saved_as_it_comes_starts_its_work(served, ui, deployment, default):
    page = ui.page
    deployment_id = served.api.deployment(deployment)["id"]
    ui.open(f"deployments/deployment/{deployment_id}")
    page.get_by_role("button", name="Schedule").first.click()
    page.get_by_role("dialog").get_by_text(f"Default: {default}").first.wait_for()
    page.get_by_role("button", name="Save").click()
    (schedule,) = eventually(lambda: served.api.deployment(deployment)["schedules"])
    ui.leave()
    only = {"deployment_id": {"any_": [deployment_id]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
    tick = eventually(lambda: served.api.post("/flow_runs/filter", flow_runs=only), 90, 1)[0]
    served.api.http.delete(f"/deployments/{deployment_id}/schedules/{schedule['id']}")

    if deployment == "evaluate":
        served.api.ended(served.api.start("train", name="latest", iterations=1))
    flow_run = served.api.start(deployment, **tick["parameters"])  # Not an hour from now.
    candidate = served.folder / "runs/nightly" / CANDIDATES / "000001/rollouts"
    is_at_work = (
        candidate.exists if deployment == "retrain" else partial(served.api.artifacts, flow_run)
    )
    eventually(is_at_work, 90, 0.5)
    if deployment != "evaluate":
        served.api.post(f"/flow_runs/{flow_run}/set_state", state={"type": "CANCELLING"})
    assert served.api.ended(flow_run)["type"] in ("COMPLETED", "CANCELLED")
    assert "Crash" not in served.api.logs(flow_run)


def test_a_run_of_the_command_shows_and_ctrl_c_stops_everything(served, ui):
    command = ("train", "cartpole-ppo", "iterations=2", "name=by-hand")
    assert (
        cli(
            *command,
            cwd=served.folder,
            env={"PREFECT_HOME": served.env["PREFECT_HOME"], "PREFECT_API_URL": ""},
        ).returncode
        == 0
    )
    ui.page.get_by_role("link", name="Runs").first.click()
    ui.page.get_by_text("by-hand-seed-0").first.wait_for()
    ui.leave()

    served.api.start("train", name="long", iterations=9999)
    eventually((served.folder / "runs/long/rollouts/000002.arrow").exists)
    served.press_ctrl_c()
    assert History.of(served.folder / "runs/long").summary()["status"] == "interrupted"
    print(served.said)
