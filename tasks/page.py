"""The artifacts on a flow run's page. Nothing here can fail a run, or hold up an iteration."""

import contextlib
import contextvars
import json
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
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

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_FIRST_REDRAW_SECONDS = 60
_LONGEST_REDRAW_SECONDS = 600
_PATIENCE_SECONDS = 5
"""How long the end of a flow run waits for a server that is away."""


class _Page:
    """Keeps one artifact for each key."""

    def __init__(self, client: SyncPrefectClient) -> None:
        self._client = client
        self._flow_run = UUID(flow_run.id)
        of_this_run = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[self._flow_run]))
        existing = client.read_artifacts(artifact_filter=of_this_run)
        self._ids = {artifact.key: artifact.id for artifact in existing}

    def show(self, contents: Mapping[str, Any]) -> None:
        """A number is a progress bar, a list a table, and text is Markdown."""
        for key, data in contents.items():
            kind = "markdown" if isinstance(data, str) else "progress"
            if isinstance(data, list):
                kind = "table"
                data = json.dumps(data)
            fields = {"data": data, "description": artifacts.describe(key, data)}
            if key in self._ids:
                self._client.update_artifact(self._ids[key], ArtifactUpdate(**fields))
            else:
                new = ArtifactCreate(key=key, type=kind, flow_run_id=self._flow_run, **fields)
                self._ids[key] = self._client.create_artifact(new).id

    def clear(self) -> None:
        while self._ids:
            self._client.delete_artifact(self._ids.popitem()[1])

    def belongs_to(self, run: Run) -> None:
        record_run_dir(self._client, run.storage.root)


def _in_background(work: Callable[[_Page], None]) -> threading.Thread:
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
    """After Retry, what the attempt before left on the page no longer holds."""
    if flow_run.run_count > 1:
        _in_background(_Page.clear).join(_PATIENCE_SECONDS)


def publish(key: str, data: str | float) -> None:
    _in_background(lambda page: page.show({key: data})).join(_PATIENCE_SECONDS)


class _IterationLines:
    """Logs the first iteration and the last, and others at pauses that grow with the run."""

    def __init__(self, total: int) -> None:
        self._logger = get_run_logger()
        self._pace = Pace(total)
        self._total = total
        self._begun = self._due = time.monotonic()

    def __call__(self, metrics: Mapping[str, Any]) -> None:
        text = self._pace.describe(metrics, in_all=True)
        now = time.monotonic()
        if now >= self._due or metrics["iteration"] == self._total:
            self._logger.info("iteration %s", text)
            self._due = now + min(max((now - self._begun) / 20, _PROGRESS_SECONDS), 60)


@contextlib.contextmanager
def run_page(run: Run) -> Iterator[None]:
    """Keep the page up with `run`, and complete it however the run ends."""
    over = threading.Event()
    last: dict[str, Any] = {}

    under_way = artifacts.summary_under_way(run.config.name, run.storage.root)
    run.listeners.append(_IterationLines(run.requested.iterations))

    def progress() -> dict[str, float]:
        return {"progress": 100 * run.iteration / max(run.requested.iterations, 1)}

    def follow(page: _Page) -> None:
        pause = _FIRST_REDRAW_SECONDS
        redraw_at = time.monotonic() + pause
        page.belongs_to(run)
        shown = progress()
        page.show(shown | {"summary": under_way})
        while not over.wait(_PROGRESS_SECONDS):
            with contextlib.suppress(Exception):  # The server may well be back for the end.
                current = progress()
                if current != shown:
                    shown = current
                    page.show(shown)
                    if time.monotonic() > redraw_at:
                        pause = min(2 * pause, _LONGEST_REDRAW_SECONDS)
                        redraw_at = time.monotonic() + pause
                        page.show(_drawn_apart(run))
        page.show(progress() | last)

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
            last |= artifacts.of_run(History(run.storage), reword, brief=interrupted)
        except Exception as error:
            _log.warning("The flow run's artifacts could not be made: %s", error)
        over.set()
        thread.join(1 if interrupted else _PATIENCE_SECONDS)


def _drawn_apart(run: Run) -> dict[str, Any]:
    """In a process of its own, so that ours does not grow with Matplotlib and the whole journal."""
    command = [sys.executable, "-m", artifacts.__name__, str(run.storage.root)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=120))
