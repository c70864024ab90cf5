"""The addresses of pages in the Prefect UI, for links in artifacts.

They name no host or port, so they work through an SSH tunnel and after `serve` has moved. Prefect's
pages are addressed relative to an artifact's page, since its UI may be mounted under any prefix.
"""

import re
from urllib.parse import quote

_UI = "../.."
DEPLOYMENTS = f"{_UI}/deployments"
REPORT_PAGE = "/rllib-lite/report"
"""Where the server of `rllib-lite serve` shows a report. `hosting/own_pages.py` answers it."""


def flow_run(flow_run_id: object) -> str:
    """The page of a flow run."""
    return f"{_UI}/runs/flow-run/{flow_run_id}"


def flow_runs_in(text: str) -> set[str]:
    """The ids of the flow runs to which the Markdown `text` links."""
    return set(re.findall(re.escape(f"]({flow_run('')}") + r"([0-9a-f-]{36})\)", text))


def artifact(artifact_id: object) -> str:
    """The page that shows the whole of an artifact."""
    return f"{_UI}/artifacts/artifact/{artifact_id}"


def report(path: str) -> str:
    """The page that shows the HTML report at `path`, which is absolute or an s3:// address."""
    return f"{REPORT_PAGE}?path={quote(path, safe='', errors='replace')}"
