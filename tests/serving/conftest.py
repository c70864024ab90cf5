"""A real `serve` and a real browser, for `make ui`.

SCREENSHOTS names a folder for the manual's pictures, and PAGES one for pictures to look at.
"""

import os
import re
import shutil
from pathlib import Path

import httpx
import pytest
from served import Served

WIDE = {"width": 1200, "height": 1100}
NARROW = {"width": 420, "height": 900}

# A placeholder may come back after the body was first drawn, so look and read in one go.
TEXT_OF_DRAWN_ARTIFACT = """() => {
    const main = [...document.querySelectorAll("main")].at(-1);
    const isDrawn = main?.innerText.includes("Show Raw Data")
        && !main.querySelector("[data-slot=skeleton]");
    return isDrawn && main.innerText;
}"""


class Ui:
    """What a person does in the Prefect UI."""

    def __init__(self, served, page):
        self.served = served
        self.page = page

    def log_in(self):
        self.page.goto(self.served.api.address)
        self.page.locator("input[type=password]").fill(self.served.api.password)
        self.page.keyboard.press("Enter")
        self.page.get_by_text("The finished runs of each environment").wait_for()

    def open(self, path):
        self.page.goto(f"{self.served.api.address}/v2/{path}")

    def leave(self):
        """Without a GPU, a flow run's timeline takes a whole core to draw."""
        self.page.goto("about:blank")

    def visit(self, flow_run, tab):
        self.open(f"runs/flow-run/{flow_run}?tab={tab}")

    def text(self):
        return self.page.locator("main").last.inner_text()

    def submit(self, recipe, name, *rows, deployment="train", fields=(), picture=None):
        """Fill a deployment's form, and return the new flow run's id.

        Each of `rows` is an override, or a pair such as ("grid", line). "" is a blank row.
        """
        page = self.page
        self.open("deployments")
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
        for row in rows:
            key, text = row if isinstance(row, tuple) else ("overrides", row)
            add = page.get_by_role("button", name="Add item").nth(-1 if key == "overrides" else 0)
            group = add.locator("xpath=ancestor::*[@role='group' or self::fieldset][1]")
            items = group.get_by_role("textbox")
            count = items.count()
            add.click()
            if text:
                items.nth(count).fill(text)
        if picture:
            self.picture(picture)
        page.get_by_role("button", name="Submit").click()
        address = page.get_by_role("link", name="View run").get_attribute("href")
        self.leave()
        return address.rpartition("/")[2]

    def choose(self, flow_run, action, seconds=None):
        """Choose `action` in the flow run's menu, and confirm it. `seconds` is a Pause's length."""
        page = self.page
        self.visit(flow_run, "Details")
        page.locator("main").last.get_by_role("button", name="Open menu").first.click()
        page.get_by_role("menuitem", name=action).click()
        dialog = page.get_by_role("alertdialog").or_(page.get_by_role("dialog"))
        if seconds:
            dialog.get_by_role("spinbutton").fill(str(seconds))
        confirm = dialog.get_by_role("button", name=re.compile(f"^{action}|Confirm|Submit")).last
        with page.expect_response(lambda answer: self._changes(answer.request, flow_run)):
            confirm.click()
        self.leave()

    @staticmethod
    def _changes(request, flow_run):
        return flow_run in request.url and request.method in ("POST", "DELETE")

    def cards(self, flow_run):
        """The text of each card on the flow run's Artifacts tab, by the card's key."""
        self.visit(flow_run, "Artifacts")
        cards = self.page.get_by_role("link").filter(has=self.page.get_by_role("heading"))
        cards.first.wait_for()
        texts = {
            card.get_by_role("heading").inner_text(): card.inner_text() for card in cards.all()
        }
        assert len(texts) == cards.count()
        self.leave()
        return texts

    def artifact(self, flow_run, key):
        """Open that artifact of the flow run, and give the text of its page."""
        page = self.page
        self.visit(flow_run, "Artifacts")
        page.get_by_role("link").filter(has=page.get_by_role("heading", name=key)).click()
        text = page.wait_for_function(TEXT_OF_DRAWN_ARTIFACT).json_value()
        self.look(f"{self.served.api.flow_run(flow_run)['name']} {key}")
        return text

    def entry_in_list(self, flow_run):
        """The text of the flow run's entry in the list of runs."""
        self.open("runs")
        link = self.page.locator(f"a[href$='{flow_run}']").first
        link.wait_for()
        self.page.wait_for_timeout(1500)  # Until the row is laid out, tags may be folded into "+1".
        return link.locator("xpath=ancestor::li[last()]").inner_text()

    def picture(self, name):
        folder = os.environ.get("SCREENSHOTS")
        if folder:
            self.page.wait_for_timeout(2000)
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def look(self, name):
        folder = os.environ.get("PAGES")
        if folder:
            name = re.sub(r"\W+", "-", name)
            for size in (NARROW, WIDE):
                self.page.set_viewport_size(size)
                self.page.wait_for_timeout(700)
                self.page.screenshot(path=Path(folder, f"{name}-{size['width']}.png"))


@pytest.fixture(scope="module")
def served(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp(request.path.stem.removeprefix("test_"), numbered=False)
    with Served(folder) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or pytest.fail("put chromium on the PATH")
        quiet = ["--disable-background-networking", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def ui(served, browser):
    """A browser that is logged in. It must contact no other host, and run no user's script."""
    context = browser.new_context(viewport=WIDE)
    hosts = set()
    alerts = []
    context.on("request", lambda request: hosts.add(httpx.URL(request.url[:200]).host))
    context.on("dialog", lambda dialog: (alerts.append(dialog.message), dialog.dismiss()))
    ui = Ui(served, context.new_page())
    ui.log_in()
    yield ui
    context.close()
    assert hosts <= {"127.0.0.1", ""}
    assert not alerts
