"""`make ui`: `serve` through a real browser. SCREENSHOTS names a folder for the pictures."""

import os
import re
import shutil
from pathlib import Path

import httpx
import pytest
from runs import cli, eventually, metrics
from served import Served

from rllib_lite.storage.history import History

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
    page, hosts = browser.new_page(viewport={"width": 1200, "height": 1100}), set()
    page.on("request", lambda request: hosts.add(httpx.URL(request.url[:200]).host))
    page.goto(served.api.address)
    page.locator("input[type=password]").fill(served.api.password)
    page.keyboard.press("Enter")
    page.wait_for_url("**/dashboard*")
    yield page
    page.close()
    assert hosts <= {"127.0.0.1", ""}


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(folder, f"{name}.png"))


def submit(page, recipe, name, *overrides, picture_name=None):
    """Fill the form of `train`, and return the new flow run's id."""
    page.get_by_role("link", name="Deployments").first.click()
    page.get_by_role("link", name="train", exact=True).first.click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    page.get_by_role("button", name="Select recipe").click()
    page.get_by_role("option", name=recipe).click()
    page.get_by_role("textbox", name="name (Optional)").fill(name)
    for override in overrides:
        page.get_by_role("button", name="Add item").click()
        page.get_by_role("tabpanel", name="Form").get_by_role("textbox").last.fill(override)
    if picture_name:
        picture(page, picture_name)
    page.get_by_role("button", name="Submit").click()
    return page.get_by_role("link", name="View run").get_attribute("href").rpartition("/")[2]


def visit(page, served, flow_run, tab):
    page.goto(f"{served.api.address}/v2/runs/flow-run/{flow_run}?tab={tab}")


def test_without_the_password_the_api_answers_401(served):
    url = f"{served.api.address}/api/deployments/filter"
    assert httpx.post(url).status_code == httpx.post(url, auth=("a", "b")).status_code == 401
    assert served.password_file.stat().st_mode & 0o777 == 0o600
    asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in httpx.options(url, headers=asking).headers
    sockets = [own for process in served.family() for own in process.net_connections()]
    assert {own.laddr.ip for own in sockets} == {"127.0.0.1"}


def test_the_form_starts_a_run_that_completes_with_its_artifacts(served, page):
    flow_run = submit(page, "cartpole-grpo", "first", "evaluation.every=5", picture_name="ui-form")
    page.goto("about:blank")  # Without a GPU, the timeline takes a whole core to draw.
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert metrics(served.folder / "runs/first")[4]["eval_return"]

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


def test_cancel_stops_a_run_and_retry_continues_it(served, page):
    run_dir, idle = served.folder / "runs/again", set(served.family())
    flow_run = submit(page, "cartpole-ppo", "again", "iterations=250")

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
    choose("Cancel")
    assert served.api.ended(flow_run)["type"] == "CANCELLED"
    eventually(lambda: set(served.family()) <= idle, 15)
    assert History.of(run_dir).summary()["status"] == "interrupted"
    before = metrics(run_dir)

    choose("Retry")
    assert served.api.ended(flow_run)["type"] == "COMPLETED"
    assert (metrics(run_dir)[: len(before)], len(metrics(run_dir))) == (before, 250)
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
