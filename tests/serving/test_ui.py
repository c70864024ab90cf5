"""`make ui`: `serve` through a real browser. SCREENSHOTS names a folder for the pictures.

PAGES names one for pictures of the summaries, to look at.
"""

import os
import re
import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest
from runs import cli, eventually, metrics
from served import Served

from rllib_lite.storage.history import History
from rllib_lite.storage.layout import CANDIDATES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("ui", numbered=False)) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or pytest.fail("put chromium on the PATH")
        quiet = ["--disable-background-networking", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def page(served, browser):
    page = browser.new_page(viewport={"width": 1200, "height": 1100})
    hosts = set()
    page.on("request", lambda request: hosts.add(httpx.URL(request.url[:200]).host))
    page.goto(served.api.address)
    page.locator("input[type=password]").fill(served.api.password)
    page.keyboard.press("Enter")
    page.wait_for_url("**/dashboard*")
    yield page
    page.close()
    assert hosts <= {"127.0.0.1", ""}


def picture(page, name):
    folder = os.environ.get("SCREENSHOTS")
    if folder:
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(folder, f"{name}.png"))


def submit(page, recipe, name, *overrides, picture_name=None, deployment="train", fields=()):
    """Fill a deployment's form, and return the new flow run's id."""
    page.get_by_role("link", name="Deployments").first.click()
    page.get_by_role("link", name=deployment, exact=True).first.click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    if recipe:
        page.get_by_role("button", name="Select recipe").click()
        page.get_by_role("option", name=recipe).click()
    page.get_by_role("textbox", name="name (Optional)").fill(name)
    for label, text in dict(fields).items():
        role = "spinbutton" if text.isdigit() else "textbox"
        page.get_by_role(role, name=label).first.fill(text)
    for override in overrides:
        key, text = override if isinstance(override, tuple) else ("overrides", override)
        add = page.get_by_role("button", name="Add item").nth(0 if key == "grid" else -1)
        items = add.locator("xpath=ancestor::*[@role='group' or self::fieldset][1]").get_by_role(
            "textbox"
        )
        count = items.count()
        add.click()
        items.nth(count).fill(text)
    if picture_name:
        picture(page, picture_name)
    page.get_by_role("button", name="Submit").click()
    return page.get_by_role("link", name="View run").get_attribute("href").rpartition("/")[2]


def artifact(page, served, flow_run, key):
    """Wait for the flow run to complete, and give the text of that artifact's page."""
    page.goto("about:blank")
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    visit(page, served, flow_run, "Artifacts")
    page.get_by_role("link").filter(has=page.get_by_role("heading", name=key)).click()
    page.get_by_text("Show Raw Data").wait_for()  # The page before has cells too.
    page.get_by_role("cell").first.wait_for()
    folder = os.environ.get("PAGES")
    if folder:
        page.screenshot(path=Path(folder, f"{served.api.flow_run(flow_run)['name']}.png"))
    text = page.locator("main").last.inner_text()
    page.goto(f"{served.api.address}/v2/dashboard")
    return text


def visit(page, served, flow_run, tab):
    page.goto(f"{served.api.address}/v2/runs/flow-run/{flow_run}?tab={tab}")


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


def test_the_form_starts_a_run_that_completes_with_its_artifacts(served, page):
    flow_run = submit(page, "cartpole-grpo", "first", "evaluation.every=5", picture_name="ui-form")
    page.goto("about:blank")  # Without a GPU, the timeline takes a whole core to draw.
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert metrics(served.folder / "runs/first")[4]["eval_return"]
    assert served.api.flow_run(flow_run)["name"] == "first"

    visit(page, served, flow_run, "Task%20Runs")
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_role("link", name="release").first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("Completed").first.wait_for()
    page.get_by_text("100%").wait_for()
    picture(page, "ui-run")
    cards = {
        key: page.get_by_role("link")
        .filter(has=page.get_by_role("heading", name=key))
        .get_attribute("href")
        for key in ("groups", "summary", "learning-curve")
    }
    for key, text in (("groups", "dropped"), ("summary", str(served.folder / "runs/first"))):
        page.goto(served.api.address + cards[key])
        page.get_by_text(text).first.wait_for()
    page.goto(served.api.address + cards["learning-curve"])
    page.wait_for_function("document.querySelector('img[alt^=Return]')?.naturalWidth > 0")


def test_a_bad_value_shows_our_message(served, page):
    flow_run = submit(page, "cartpole-ppo", "bad", "algorithm.epoch=3")
    assert served.api.ended(flow_run)["type"] == "FAILED"
    visit(page, served, flow_run, "Logs")
    page.get_by_text("Did you mean algorithm.epochs?").first.wait_for()
    assert "Traceback" not in page.content()


def test_advice_names_the_forms_fields_and_can_be_followed(served, page):
    refused = submit(page, "cartpole-grpo", "first", "seed=5", "iterations=1")
    advice = served.api.ended(refused)["message"]
    assert ("another `name`" in advice, "`from_run` first " in advice) == (True, True)
    assert "--" not in advice
    page.goto(f"{served.api.address}/v2/dashboard")
    fields = {"from_run": "first", "Run Name": "Tuesday try"}
    followed = submit(page, "cartpole-grpo", "second", "seed=5", "iterations=1", fields=fields)
    assert "runs/second" in artifact(page, served, followed, "summary")
    assert History.of(served.folder / "runs/second").inputs.origin.endswith("runs/first")
    assert served.api.flow_run(followed)["name"] == "Tuesday try"

    scored = submit(page, None, "Tuesday try", deployment="evaluate")
    assert "runs/second/evaluations" in artifact(page, served, scored, "evaluation")
    unknown = served.api.ended(submit(page, None, "frist", deployment="evaluate"))["message"]
    assert "Did you mean first? The runs are second, first" in unknown


def test_a_tick_and_a_sweep_say_who_won(served, page):
    quick = "iterations=2", "evaluation.final_episodes=10"
    for _ in range(2):
        tick = submit(page, "cartpole-ppo", "job", *quick, deployment="retrain")
        text = artifact(page, served, tick, "summary")
    assert re.search(r"candidate\s+return .*champion\s+return .*same 10 unseen", text, re.S)
    grid = "grid", "algorithm.learning_rate=[0.001, 0.00101]"
    sweep = submit(
        page, "cartpole-ppo", "", grid, *quick, deployment="sweep", fields={"parallel": "2"}
    )
    text = artifact(page, served, sweep, "summary")
    assert served.api.flow_run(sweep)["parameters"]["parallel"] == 2
    assert re.search(r"Best on CartPole-v1: algorithm.learning_rate=.*interval.*within noise", text)


@pytest.mark.parametrize(
    ("deployment", "default"),
    [("train", "cartpole-ppo"), ("evaluate", "empty"), ("retrain", "nightly"), ("sweep", "[0, 1")],
)
def test_a_schedule_that_is_saved_as_it_comes_starts_its_work(served, page, deployment, default):
    deployment_id = served.api.deployment(deployment)["id"]
    page.goto(f"{served.api.address}/v2/deployments/deployment/{deployment_id}")
    page.get_by_role("button", name="Schedule").first.click()
    page.get_by_role("dialog").get_by_text(f"Default: {default}").first.wait_for()
    page.get_by_role("button", name="Save").click()
    (schedule,) = eventually(lambda: served.api.deployment(deployment)["schedules"])
    page.goto("about:blank")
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


def test_cancel_stops_a_run_and_retry_continues_it(served, page):
    run_dir = served.folder / "runs/again"
    idle = set(served.family())
    flow_run = submit(page, "cartpole-ppo", "again", "iterations=900")

    def choose(action):
        visit(page, served, flow_run, "Details")
        page.locator("main").last.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name=action).click()
        page.get_by_role("alertdialog").or_(page.get_by_role("dialog")).get_by_role(
            "button", name=re.compile(f"{action} .|Confirm|^Retry")
        ).last.click()
        page.wait_for_timeout(1000)
        page.goto("about:blank")

    eventually((run_dir / "rollouts/000002.arrow").exists)
    visit(page, served, flow_run, "Logs")
    lines = page.get_by_text(re.compile(r"iteration \d+/900, [\d,]+ steps, return .* left"))
    lines.first.wait_for()
    lines.nth(lines.count()).wait_for()  # One more, without a reload.
    picture(page, "ui-log")
    choose("Cancel")
    assert served.api.ended(flow_run)["type"] == "CANCELLED"
    eventually(lambda: set(served.family()) <= idle, 15)
    assert History.of(run_dir).summary()["status"] == "interrupted"
    before = metrics(run_dir)

    assert "Crash" not in served.api.logs(flow_run)
    assert "interrupted" in served.api.artifacts(flow_run)["summary"]

    choose("Retry")
    eventually(lambda: len(metrics(run_dir)) > len(before) + 5)
    assert "| running |" in served.api.artifacts(flow_run)["summary"]
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert (metrics(run_dir)[: len(before)], len(metrics(run_dir))) == (before, 900)
    only = {"flow_run_id": {"any_": [flow_run]}}
    assert len(served.api.post("/artifacts/filter", artifacts=only)) == 3


def test_a_run_of_the_command_shows_and_ctrl_c_stops_everything(served, page):
    command = ("train", "cartpole-ppo", "iterations=2", "name=by-hand")
    assert (
        cli(
            *command,
            cwd=served.folder,
            env={"PREFECT_HOME": served.env["PREFECT_HOME"], "PREFECT_API_URL": ""},
        ).returncode
        == 0
    )
    page.get_by_role("link", name="Runs").first.click()
    page.get_by_text("by-hand-seed-0").first.wait_for()
    page.goto("about:blank")

    served.api.start("train", name="long", iterations=9999)
    eventually((served.folder / "runs/long/rollouts/000002.arrow").exists)
    served.press_ctrl_c()
    assert History.of(served.folder / "runs/long").summary()["status"] == "interrupted"
    print(served.said)
