"""Keeping a run's status and its Prefect flow run in step.

Left alone, Prefect shows a killed flow run as Running for ever, and its Cancel does nothing to a
flow that was called directly. This module closes such flow runs, and makes Cancel an interrupt.
"""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect import State, get_client
from prefect.exceptions import CancelledRun
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled, Crashed

from rllib_lite.hosting.messages import warnings_shown
from rllib_lite.pipeline.run import Run

_POLL_SECONDS = 2


class Cancellation(KeyboardInterrupt):
    """The flow run was cancelled in Prefect. It unwinds the run as Ctrl-C does."""


@contextlib.contextmanager
def supervised(run: Run) -> Iterator[None]:
    """Record how the run ends, obey Cancel, and show the run's warnings in Prefect's logs."""
    close_dead_flow_run(run.store.status.get("flow_run_id"))
    with warnings_shown(), run.attempt(flow_run.id), obeying_cancel():
        yield


@contextlib.contextmanager
def in_subflow() -> Iterator[None]:
    """Pass a subflow's cancellation on as our own, which nobody takes for a failure."""
    try:
        yield
    except CancelledRun:
        raise Cancellation from None


def cancelled(message: str | None = None) -> Any:
    """The state that a flow returns, in place of its result, to end as Cancelled."""
    return Cancelled(message=message)


def close_dead_flow_run(dead: str | None) -> None:
    """Mark the flow run with the id `dead` as Crashed, if it still seems to be running.

    After kill -9 it would stay Running for ever. Call this only while holding the lock that its
    process held, which proves that process gone.
    """
    if dead and dead != flow_run.id:
        # It may have been on another server, or in a database that is gone.
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(dead)).state
            if state and (state.is_running() or state.is_cancelling()):
                message = f"Its process died. The flow run {flow_run.name} continues the run."
                client.set_flow_run_state(UUID(dead), Crashed(message=message), force=True)


@contextlib.contextmanager
def obeying_cancel() -> Iterator[None]:
    """Raise `Cancellation` inside the block if the flow run is cancelled in Prefect.

    Cancel only sets a state. A deployment's runner acts on it, but a direct call has no runner, so
    a thread polls the state and sends a signal. That works only for a flow in the main thread.
    """
    if deployment.id or threading.current_thread() is not threading.main_thread():
        yield
        return
    flow_run_id = UUID(flow_run.id)
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            # A new client loads all root certificates, so one is kept until a call fails.
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                while not _is_cancelled(client.read_flow_run(flow_run_id).state):
                    if finished.wait(_POLL_SECONDS):
                        return
                if not finished.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                return

    def interrupt(number: int, frame: object) -> None:
        if not finished.is_set():
            raise Cancellation

    previous_handler = signal.signal(signal.SIGUSR2, interrupt)
    threading.Thread(target=contextvars.copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        signal.signal(signal.SIGUSR2, previous_handler)


def _is_cancelled(state: State[Any] | None) -> bool:
    return state is not None and (state.is_cancelling() or state.is_cancelled())
