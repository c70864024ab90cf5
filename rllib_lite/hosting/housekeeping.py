"""What `rllib-lite serve` does every few seconds, so that the UI stays true while no flow runs."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter

from rllib_lite.errors import Error
from rllib_lite.hosting.abandoned import close_abandoned_flow_runs
from rllib_lite.hosting.pages import ranking
from rllib_lite.hosting.pages.page import Page, has_outcome
from rllib_lite.hosting.pages.training import has_finished, store_entry
from rllib_lite.hosting.pauses import resume_when_due
from rllib_lite.hosting.run_names import run_dir_of
from rllib_lite.reports import artifacts, headlines
from rllib_lite.storage.history import History

_log = logging.getLogger(__name__)
_POLL_SECONDS = 4


def keep_house(stopped: threading.Event) -> None:
    """Look after the flow runs and the ranking, until `stopped` is set."""
    with get_client(sync_client=True) as client:
        chores: list[Callable[[], None]] = [
            partial(close_abandoned_flow_runs, client),
            partial(resume_when_due, client),
            partial(_drop_deleted_runs, client),
        ]
        _attempt(partial(rank_earlier_runs, client, stopped))
        while not stopped.is_set():
            for chore in chores:
                _attempt(chore)
            stopped.wait(_POLL_SECONDS)


def _attempt(chore: Callable[[], None]) -> None:
    try:
        chore()
    except Exception:  # The runner reports a server that is away.
        _log.debug("A chore of serve failed.", exc_info=True)


def _drop_deleted_runs(client: SyncPrefectClient) -> None:
    if ranking.shows_a_deleted_run(client):
        ranking.update_ranking(client)


def rank_earlier_runs(client: SyncPrefectClient, stopped: threading.Event) -> None:
    """Give an outcome and a rank to the completed training runs that have none.

    Those are the runs of earlier releases, and runs that ended while the server was away.
    """
    for flow_run in _completed_training_runs(client):
        run_dir = run_dir_of(flow_run)
        if stopped.is_set():
            return
        if run_dir and not has_outcome(flow_run):
            with contextlib.suppress(Error):  # The run directory is gone, or is damaged.
                _show_outcome(Page(client, flow_run.id), History.of(run_dir))
    ranking.update_ranking(client)


def _completed_training_runs(client: SyncPrefectClient) -> Iterator[FlowRun]:
    training = FlowFilter.model_validate({"name": {"any_": ["train"]}})
    completed = FlowRunFilter.model_validate({"state": {"type": {"any_": ["COMPLETED"]}}})
    for offset in itertools.count(0, ranking.PAGE_SIZE):
        flow_runs = client.read_flow_runs(
            flow_filter=training, flow_run_filter=completed, offset=offset, limit=ranking.PAGE_SIZE
        )
        if not flow_runs:
            return
        yield from flow_runs


def _show_outcome(page: Page, history: History) -> None:
    """Show the run's result on `page`, unless another flow run has trained it on since."""
    if not has_finished(page, history):
        return
    headline = headlines.of_ended_run(history.summary())
    page.show({"summary": artifacts.run_summary(history, headline)})
    store_entry(page, history)
    page.tag(headline.tags)
