"""Keeping a run's status and its Prefect flow run in step."""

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
    """After kill -9 a flow run stays Running for ever. Call this while holding its lock."""
    if dead and dead != flow_run.id:
        # It may have been on another server, or in a database that is gone.
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            state = client.read_flow_run(UUID(dead)).state
            if state and (state.is_running() or state.is_cancelling()):
                message = f"Its process died. The flow run {flow_run.name} continues the run."
                client.set_flow_run_state(UUID(dead), Crashed(message=message), force=True)


@contextlib.contextmanager
def obeying_cancel() -> Iterator[None]:
    """Cancel only sets a state. A deployment's runner acts on it; a direct call has no runner."""
    if deployment.id or threading.current_thread() is not threading.main_thread():
        yield
        return
    ours, over = UUID(flow_run.id), threading.Event()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            # A new client loads all root certificates, so one is kept until a call fails.
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                while not _is_cancelled(client.read_flow_run(ours).state):
                    if over.wait(_POLL_SECONDS):
                        return
                if not over.is_set():
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                return

    def interrupt(number: int, frame: object) -> None:
        if not over.is_set():
            raise Cancellation

    before = signal.signal(signal.SIGUSR2, interrupt)
    threading.Thread(target=contextvars.copy_context().run, args=[watch], daemon=True).start()
    try:
        yield
    finally:
        over.set()
        signal.signal(signal.SIGUSR2, before)


def _is_cancelled(state: State[Any] | None) -> bool:
    return state is not None and (state.is_cancelling() or state.is_cancelled())
