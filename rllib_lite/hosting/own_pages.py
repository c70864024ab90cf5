"""The pages that the server of `rllib-lite serve` has beside Prefect's: the home page and reports.

Prefect's UI keeps the password in the browser's storage and adds it to its own requests, so a plain
link carries none. A report's address therefore gives a page with no content, whose script fetches
the report with that password.
"""

import base64
import hmac
from urllib.parse import urlencode

from prefect.client.orchestration import SyncPrefectClient
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from rllib_lite.errors import Error
from rllib_lite.hosting.pages.ranking import ranking_id
from rllib_lite.jobs.outputs import is_our_output
from rllib_lite.reports.links import REPORT_PAGE
from rllib_lite.storage.places import inside, place, runs_folder

_REPORT_CONTENT = f"{REPORT_PAGE}/content"
_NOT_STORED = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_VIEWER = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>rllib-lite report</title>
<style>
body {{ margin: 0; font: 15px/1.5 system-ui, sans-serif }}
p {{ margin: 2rem }}
iframe {{ position: fixed; width: 100%; height: 100%; border: 0 }}
</style>
<p id="message">Loading the report.</p>
<p id="login" hidden><a href="/" target="_blank">Log in</a>, and then reload this page.</p>
<iframe id="report" title="The report" sandbox hidden></iframe>
<script>
async function showReport() {{
  const password = localStorage.getItem("prefect-password");
  const headers = password ? {{ Authorization: "Basic " + password }} : {{}};
  const answer = await fetch("{_REPORT_CONTENT}" + location.search, {{ headers }});
  const text = await answer.text();
  const [message, login, report] = ["message", "login", "report"].map(
    (id) => document.getElementById(id)
  );
  if (answer.ok) report.srcdoc = text;
  else message.textContent = text;
  report.hidden = !answer.ok;
  message.hidden = answer.ok;
  login.hidden = answer.status !== 401;
}}
showReport();
</script>
"""


def own_routes(api_url: str, password: str) -> list[Route]:
    """The routes to put before Prefect's, in the server at `api_url` that asks for `password`."""
    expected_header = b"Basic " + base64.b64encode(password.encode())

    def home(request: Request) -> Response:
        # Prefect's menu has no entry that leads to an artifact, so the ranking is where one lands.
        with SyncPrefectClient(api_url, auth_string=password) as client:
            target = {"redirectTo": f"/artifacts/artifact/{ranking_id(client)}"}
        return RedirectResponse(f"/v2/login?{urlencode(target)}")

    def viewer(request: Request) -> Response:
        return HTMLResponse(_VIEWER)

    def report(request: Request) -> Response:
        header = request.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(header, expected_header):
            return PlainTextResponse("A report needs the password.", 401)
        return _report_at(request.query_params.get("path", ""))

    return [Route("/", home), Route(REPORT_PAGE, viewer), Route(_REPORT_CONTENT, report)]


def _report_at(path: str) -> Response:
    """The file at `path`, if it is a report of ours inside the runs folder, symlinks resolved."""
    folder = runs_folder()
    try:
        file = place(path).resolve()
        is_inside = inside(file, folder.resolve()) is not None
        if is_inside and file.name.endswith(".html") and is_our_output(file):
            return PlainTextResponse(file.read_bytes(), headers=_NOT_STORED)
    except (Error, OSError, RuntimeError, ValueError):  # The last two: a loop of links, a NUL.
        pass
    message = f"There is no such report in {folder}, the runs folder of `rllib-lite serve`."
    return PlainTextResponse(message, 404, _NOT_STORED)
