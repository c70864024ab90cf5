"""Closing the flow runs whose process has died, and making their pages say so.

After kill -9, a flow run's page is left as it was, and without a runner its state stays Running for
ever. So a process holds a lock on a file for each of its flow runs, and removes the file when the
flow run ends. A file that is there and not locked is that of a flow run whose process died.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Crashed

from rllib_lite.errors import Error
from rllib_lite.hosting.messages import how_to_continue
from rllib_lite.hosting.pages.page import Page
from rllib_lite.hosting.pages.training import complete_page
from rllib_lite.hosting.run_names import run_dir_of
from rllib_lite.reports import artifacts, headlines
from rllib_lite.reports.headlines import Headline
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Place


def _markers_folder() -> Path:
    return get_current_settings().home / "rllib-lite-running"


@contextlib.contextmanager
def marked_alive() -> Iterator[None]:
    """Hold the current flow run's file during the block. A home that is read-only gets none."""
    marker = _markers_folder() / f"{flow_run.id}.lock"
    draft = marker.with_suffix(".new")  # It must never be seen before it is locked.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(draft.open("w")), fcntl.LOCK_EX)
            draft.replace(marker)
            stack.callback(marker.unlink, missing_ok=True)
        yield


def close_abandoned_flow_runs(client: SyncPrefectClient) -> None:
    """Close each flow run of this Prefect home whose process has died."""
    for marker in _markers_folder().glob("*.lock"):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), marker.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Since it was opened, the flow run may have ended in good order, or been retried.
            if os.path.samestat(os.fstat(file.fileno()), marker.stat()):
                _close(client, UUID(marker.stem))


def close_dead_flow_run(dead: str | None) -> None:
    """Close the flow run with the id `dead`, whose work the current flow run takes over.

    Call this only while holding the lock that its process held, which proves that process gone.
    """
    if dead and dead != flow_run.id:
        # It may have been on a server that is away, or in a database that is gone.
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            _close(client, UUID(dead), successor=flow_run.name)


def _close(client: SyncPrefectClient, dead_id: UUID, successor: str | None = None) -> None:
    """Mark a flow run as Crashed unless it has another end, and complete its page.

    `successor` is the name of the flow run that has taken its work over, if one has.
    """
    marker = _markers_folder() / f"{dead_id}.lock"
    with contextlib.suppress(ObjectNotFound):
        dead = client.read_flow_run(dead_id)
        advice = f"The flow run {successor} continues it." if successor else how_to_continue(dead)
        message = f"Its process died. {advice}"
        seems_alive = dead.state and (dead.state.is_running() or dead.state.is_cancelling())
        if seems_alive:
            client.set_flow_run_state(dead_id, Crashed(message=message), force=True)
        if seems_alive or marker.exists():
            # A successor may have trained on already, and that progress is not the dead one's.
            run_dir = None if successor else run_dir_of(dead)
            _complete_page(Page(client, dead_id), run_dir, message)
    marker.unlink(missing_ok=True)


def _complete_page(page: Page, run_dir: Place | None, message: str) -> None:
    with contextlib.suppress(Error):  # The run directory has been deleted, or is damaged.
        if run_dir:
            history = History.of(run_dir)
            history.is_live = False  # Whoever holds its lock now, it is not this flow run.
            complete_page(page, history, headlines.of_unfinished_run(history.summary(), message))
            return
    page.show({"summary": artifacts.summary_card(Headline(f"Interrupted. {message}"))})
