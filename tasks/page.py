"""Keeping the current flow run's page in the Prefect UI up to date: progress, summary and curves.

All is sent from background threads, so nothing here can fail a run or hold up an iteration.
`reports/artifacts.py` makes the contents, and `hosting/pages/` talks to the server.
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
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment, flow_run

from rllib_lite.errors import in_brief
from rllib_lite.hosting.messages import in_a_forms_words
from rllib_lite.hosting.pages.page import Page
from rllib_lite.hosting.pages.ranking import remove_pruned_runs
from rllib_lite.hosting.pages.training import complete_page
from rllib_lite.hosting.run_names import record_run_dir, run_dir_of
from rllib_lite.hosting.supervision import advice_after
from rllib_lite.pipeline.run import Run
from rllib_lite.reports import artifacts, headlines
from rllib_lite.reports.artifacts import Card, Cards
from rllib_lite.reports.headlines import Headline
from rllib_lite.reports.pace import Pace
from rllib_lite.reports.wording import how_to_train_on
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place
from rllib_lite.storage.records import Metrics, Summary

_log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5
_LONGEST_LOG_PAUSE_SECONDS = 60
# The pause between two drawings of the curves doubles, from the first of these to the second.
_FIRST_REDRAW_SECONDS = 60
_LONGEST_REDRAW_SECONDS = 600
_PATIENCE_SECONDS = 20
"""How long a flow run waits for its page. A runner kills it 30 s after a Cancel."""


class _PageWork:
    """Does `work` on the current flow run's page, in a thread. A failure is only a warning."""

    def __init__(self, work: Callable[[Page], None]) -> None:
        self._work = work
        self._done = threading.Event()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=[self._run], daemon=True).start()

    def _run(self) -> None:
        try:
            with get_client(sync_client=True) as client:
                self._work(Page(client, UUID(flow_run.id)))
        except ObjectNotFound:
            pass  # The flow run has been deleted.
        except Exception as error:
            _log.warning("The flow run's artifacts could not be updated: %s", error)
        finally:
            self._done.set()

    def wait(self) -> None:
        """Wait for the work. A Cancel that comes just now does not leave the page half done."""
        try:
            self._done.wait(_PATIENCE_SECONDS)
        except BaseException:
            self._done.wait(_PATIENCE_SECONDS)
            raise


def clear_earlier_attempt() -> None:
    """After Retry or Resume, take back what the attempt before has shown."""
    _PageWork(Page.clear).wait()


def unrank_pruned_runs(folder: Place) -> None:
    """Take the runs out of the ranking that have been deleted from `folder`."""
    _PageWork(lambda page: remove_pruned_runs(page.client, folder)).wait()


def publish(cards: Cards) -> None:
    """Show `cards` on the current flow run's page."""
    _PageWork(lambda page: page.show(cards)).wait()


def conclude(headline: Headline, cards: Cards) -> None:
    """Show how the current flow run came out: in its tags, on its page and in its log."""

    def show(page: Page) -> None:
        page.show(cards)
        page.tag(headline.tags)

    get_run_logger().info("%s", headline.sentence)
    _PageWork(show).wait()


def _follow_progress(
    page: Page, share_done: Callable[[], float], finished: threading.Event
) -> Iterator[None]:
    """Keep the progress bar at `share_done` until `finished` is set. Yields whenever it moves."""
    shown = share_done()
    page.show({"progress": artifacts.progress_bar(shown)})
    while not finished.wait(_PROGRESS_SECONDS):
        current = share_done()
        if current != shown:
            shown = current
            with contextlib.suppress(Exception):  # The server may well be back for the end.
                page.show({"progress": artifacts.progress_bar(shown)})
            yield


@contextlib.contextmanager
def progress_shown(share_done: Callable[[], float]) -> Iterator[None]:
    """Keep one progress bar at `share_done`, from 0 to 1, during the block and at its end."""
    finished = threading.Event()

    def follow(page: Page) -> None:
        for _ in _follow_progress(page, share_done, finished):
            pass
        page.show({"progress": artifacts.progress_bar(share_done())})

    work = _PageWork(follow)
    try:
        yield
    finally:
        finished.set()
        work.wait()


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


class RunPage:
    """Keeps the page up with `run` during a `with` block, and completes it however the run ends.

    `earlier` are the metrics of the iterations that were finished before the flow run existed.
    """

    summary: Summary
    """The run's summary, once the block has ended without an error."""
    headline: Headline
    """How the run came out, once the block has ended without an error."""

    def __init__(self, run: Run, earlier: Sequence[Metrics] = ()) -> None:
        self._run = run
        self._earlier = earlier
        self._reword: Callable[[str], str] = in_a_forms_words if deployment.id else str
        self._was_over = run.is_over
        self._finished = threading.Event()
        self._history: History | None = None
        """The run as it was left, if its journal could be read then."""

    def __enter__(self) -> "RunPage":
        run = self._run
        if not self._was_over:
            get_run_logger().info("%s", _opening_line(run, run.iteration - len(self._earlier)))
        log_iteration = _IterationLines(run.requested.iterations)
        for metrics in self._earlier:
            log_iteration(metrics)
        run.listeners.append(log_iteration)
        self._work = _PageWork(self._follow)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._read_outcome(error)
        except Exception as problem:
            if error is None:
                raise
            _log.warning("The flow run's artifacts could not be made: %s", problem)
        finally:
            self._finished.set()
            self._work.wait()

    def _read_outcome(self, error: BaseException | None) -> None:
        history = History(self._run.storage)
        history.is_live = False  # On a full disk, its journal still says that it is running.
        summary = history.summary()
        if isinstance(error, Exception):
            cause = self._reword(in_brief(error)).removesuffix(".")
            advice = advice_after(error) if getattr(error, "retryable", True) else ""
            headline = headlines.of_unfinished_run(summary, f"The cause: {cause}. {advice}")
        elif error:
            headline = headlines.of_unfinished_run(summary, advice_after(error))
        elif summary["status"] == "interrupted":  # By its `EarlyStopping`.
            headline = headlines.of_unfinished_run(summary, f"The cause: {summary['reason']}.")
        else:
            headline = headlines.of_ended_run(summary)
        if self._was_over:
            headline = headlines.with_nothing_trained(headline, how_to_train_on(summary))
        if not isinstance(error, Exception):  # After a failure, the log ends with the error.
            get_run_logger().info("%s", headline.sentence)
        self.summary = summary
        self.headline = headline
        self._history = history

    def _follow(self, page: Page) -> None:
        run = self._run
        earlier_run_dir = run_dir_of(page.client.read_flow_run(page.flow_run_id))
        if earlier_run_dir not in (None, run.storage.root):
            page.artifact_ids.clear()  # A user's flow trains several runs. Each keeps its cards.
        record_run_dir(page.client, run.storage.root)
        page.show({"summary": artifacts.run_under_way(run.config.name, run.storage.root)})

        def share_done() -> float:
            return run.iteration / max(run.requested.iterations, 1)

        pause = _FIRST_REDRAW_SECONDS
        redraw_at = time.monotonic() + pause
        for _ in _follow_progress(page, share_done, self._finished):
            if time.monotonic() > redraw_at:
                pause = min(2 * pause, _LONGEST_REDRAW_SECONDS)
                redraw_at = time.monotonic() + pause
                with contextlib.suppress(Exception):
                    page.show(_draw_in_subprocess(run, self._finished))

        if self._history:
            complete_page(page, self._history, self.headline, self._reword)


def _opening_line(run: Run, iterations_before: int) -> str:
    config = run.requested
    task = config.env.id if config.env.exists else "logged steps"
    what = f"{config.name} on {task}, up to iteration {config.iterations:,}, in {run.storage.root}"
    if iterations_before > 0:
        return f"Continuing after iteration {iterations_before:,}: {what}"
    return f"Training {what}"


def _draw_in_subprocess(run: Run, finished: threading.Event) -> Cards:
    """The run's artifacts so far, or none if `finished` is set first.

    Made in this process, Matplotlib and the journal would stay in memory.
    """
    command = [sys.executable, "-m", artifacts.__name__, str(run.storage.root)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as drawing:
        while not finished.is_set():
            with contextlib.suppress(subprocess.TimeoutExpired):
                output, _ = drawing.communicate(timeout=0.2)
                return {key: Card(*card) for key, card in json.loads(output).items()}
        drawing.kill()
    return {}
