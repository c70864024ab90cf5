"""The artifacts on a flow run's page in the Prefect UI: its progress bar, summary and curves.

They are sent from a background thread, so nothing here can fail a run or hold up an iteration.
`reports/artifacts.py` makes their contents.
"""

import contextlib
import contextvars
import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.runtime import deployment, flow_run

from rllib_lite.hosting.messages import in_a_forms_words
from rllib_lite.hosting.run_names import record_run_dir
from rllib_lite.pipeline.run import Run
from rllib_lite.reports import artifacts
from rllib_lite.reports.pace import Pace
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Metrics

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_LONGEST_LOG_PAUSE_SECONDS = 60
# The pause between two drawings of the curves doubles, from the first of these to the second.
_FIRST_REDRAW_SECONDS = 60
_LONGEST_REDRAW_SECONDS = 600
_PATIENCE_SECONDS = 5
"""How long the end of a flow run waits for a server that is away."""


class _Page:
    """The current flow run's page, which has one artifact for each key."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._flow_run = UUID(flow_run.id)
        of_this_run = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[self._flow_run]))
        existing = client.read_artifacts(artifact_filter=of_this_run)
        self._ids = {artifact.key: artifact.id for artifact in existing}

    def show(self, contents: Mapping[str, Any]) -> None:
        """Set each artifact: a number as a progress bar, a list as a table, text as Markdown."""
        for key, data in contents.items():
            if isinstance(data, str):
                kind = "markdown"
            elif isinstance(data, list):
                kind = "table"
                data = json.dumps(data)
            else:
                kind = "progress"
            fields = {"data": data, "description": artifacts.describe(key, data)}
            if key in self._ids:
                self._client.update_artifact(self._ids[key], ArtifactUpdate(**fields))
            else:
                new = ArtifactCreate(key=key, type=kind, flow_run_id=self._flow_run, **fields)
                self._ids[key] = self._client.create_artifact(new).id

    def clear(self) -> None:
        """Delete all of the page's artifacts."""
        while self._ids:
            _, artifact_id = self._ids.popitem()
            self._client.delete_artifact(artifact_id)

    def link_to(self, run: Run) -> None:
        """Record the run directory on the flow run, so that its name can stand for the run."""
        record_run_dir(self._client, run.storage.root)


def _in_background(work: Callable[[_Page], None]) -> threading.Thread:
    """Start `work` in a thread. If it fails, that is only a warning."""

    def guarded() -> None:
        try:
            with get_client(sync_client=True) as client:
                work(_Page(client))
        except Exception as error:
            _log.warning("The flow run's artifacts could not be updated: %s", error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[guarded], daemon=True)
    thread.start()
    return thread


def clear_earlier_attempt() -> None:
    """After Retry, delete the artifacts of the attempt before, which no longer hold."""
    if flow_run.run_count > 1:
        _in_background(_Page.clear).join(_PATIENCE_SECONDS)


def publish(key: str, data: str | float) -> None:
    """Show Markdown, or a percentage as a progress bar, as the flow run's artifact `key`."""
    _in_background(lambda page: page.show({key: data})).join(_PATIENCE_SECONDS)


class _IterationLines:
    """Logs the first iteration and the last, and others at pauses that grow with the run."""

    def __init__(self, total: int) -> None:
        self._logger = get_run_logger()
        self._pace = Pace(total)
        self._total = total
        self._begun = time.monotonic()
        self._due = self._begun

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        text = self._pace.describe(metrics, in_all=True)
        now = time.monotonic()
        if now >= self._due or metrics["iteration"] == self._total:
            self._logger.info("iteration %s", text)
            pause = max((now - self._begun) / 20, _PROGRESS_SECONDS)
            self._due = now + min(pause, _LONGEST_LOG_PAUSE_SECONDS)


@contextlib.contextmanager
def run_page(run: Run, earlier: Sequence[Metrics] = ()) -> Iterator[None]:
    """Keep the page up with `run`, and complete it however the run ends.

    `earlier` are the metrics of the iterations that were finished before the flow run existed.
    """
    finished = threading.Event()
    final_artifacts: dict[str, Any] = {}

    first_summary = artifacts.summary_under_way(run.config.name, run.storage.root)
    log_iteration = _IterationLines(run.requested.iterations)
    for metrics in earlier:
        log_iteration(metrics)
    run.listeners.append(log_iteration)

    def progress() -> dict[str, float]:
        return {"progress": 100 * run.iteration / max(run.requested.iterations, 1)}

    def follow(page: _Page) -> None:
        pause = _FIRST_REDRAW_SECONDS
        redraw_at = time.monotonic() + pause
        page.link_to(run)
        shown = progress()
        page.show(shown | {"summary": first_summary})
        while not finished.wait(_PROGRESS_SECONDS):
            with contextlib.suppress(Exception):  # The server may well be back for the end.
                current = progress()
                if current != shown:
                    shown = current
                    page.show(shown)
                    if time.monotonic() > redraw_at:
                        pause = min(2 * pause, _LONGEST_REDRAW_SECONDS)
                        redraw_at = time.monotonic() + pause
                        page.show(_draw_in_subprocess(run))
        page.show(progress() | final_artifacts)

    thread = _in_background(follow)
    interrupted = False
    try:
        yield
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        raise
    finally:
        try:
            reword = in_a_forms_words if deployment.id else str
            final_artifacts |= artifacts.of_run(History(run.storage), reword, brief=interrupted)
        except Exception as error:
            _log.warning("The flow run's artifacts could not be made: %s", error)
        finished.set()
        thread.join(1 if interrupted else _PATIENCE_SECONDS)


def _draw_in_subprocess(run: Run) -> dict[str, Any]:
    """The run's artifacts so far. Made here, Matplotlib and the journal would stay in memory."""
    command = [sys.executable, "-m", artifacts.__name__, str(run.storage.root)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=120))
