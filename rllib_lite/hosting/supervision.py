"""Obeying what a person does to a flow run in Prefect, and ending it in a state that says so.

Cancel, Pause and Delete only change the server's record. A deployment's runner acts on a Cancel,
and Prefect's engine on a Pause once a task ends. Nothing acts on the rest. So a thread watches the
record, and interrupts the flow as Ctrl-C would.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, CancelledRun, ObjectNotFound, Pause, TerminationSignal
from prefect.states import Cancelled, Completed

from rllib_lite.base.interrupts import MAIN_THREAD, in_main_thread
from rllib_lite.cluster.stopping import StopFlag
from rllib_lite.errors import Error
from rllib_lite.hosting.abandoned import close_dead_flow_run, marked_alive
from rllib_lite.hosting.messages import how_to_continue, warnings_shown
from rllib_lite.hosting.pages.log import keep_log_about_the_run
from rllib_lite.hosting.pauses import is_paused_in_the_ui, keep_from_expiring
from rllib_lite.pipeline.run import Run
from rllib_lite.reports.headlines import Headline

P = ParamSpec("P")
_POLL_SECONDS = 2


class Cancellation(KeyboardInterrupt):
    """The flow run was cancelled or deleted in Prefect. It unwinds the run as Ctrl-C does."""


STOPS = (KeyboardInterrupt, Pause, TerminationSignal)
"""All that interrupts a flow: Ctrl-C or a `Cancellation`, a Pause, and a runner's Cancel."""


def current_flow_run() -> FlowRun:
    """The flow run that this code runs in, as it was when it began."""
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    return context.flow_run


def whole_flow_run(function: Callable[P, Any]) -> Callable[P, Any]:
    """Decorate the function of one of our flows, to give every way of ending its proper state."""

    @functools.wraps(function)
    def supervising(*args: P.args, **kwargs: P.kwargs) -> Any:
        keep_log_about_the_run()
        with marked_alive():
            try:
                with MAIN_THREAD.interruptible(*STOPS):
                    return function(*args, **kwargs)
            except Cancellation:
                return cancelled()
            except TerminationSignal:
                # A runner announces a Cancel before it sends SIGTERM. A busy process may miss
                # that, and Prefect would then record a crash.
                if not _is_being_cancelled():
                    raise
                return cancelled()
            except Pause:
                _settle_pause()
                raise
            except Error as error:
                get_run_logger().error("%s", error)
                raise

    return supervising


def completed(result: object, headline: Headline) -> Any:
    """The state that a flow returns to end as Completed. Its caller still gets `result`."""
    return Completed(message=headline.sentence, data=result)


def cancelled() -> Any:
    """The state that a flow returns after a `Cancellation`, in place of its result."""
    flow_run = current_flow_run()
    with get_client(sync_client=True) as client:
        try:
            client.read_flow_run(flow_run.id)
        except ObjectNotFound:
            # It can take no state. On this signal, Prefect's engine ends without setting one.
            raise Abort("its flow run was deleted; its files are kept") from None
    return Cancelled(message=f"It was stopped. {how_to_continue(flow_run)}")


def _is_being_cancelled() -> bool:
    """Whether the current flow run, or one that it is a subflow of, has been cancelled."""
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        flow_run_id: UUID | None = current_flow_run().id
        while flow_run_id:
            flow_run = client.read_flow_run(flow_run_id)
            if flow_run.state and flow_run.state.is_cancelling():
                return True
            parent_task = flow_run.parent_task_run_id
            flow_run_id = client.read_task_run(parent_task).flow_run_id if parent_task else None
    return False


def _settle_pause() -> None:
    flow_run = current_flow_run()
    with contextlib.suppress(Exception), get_client(sync_client=True) as client:
        keep_from_expiring(client, flow_run.id)
        if flow_run.parent_task_run_id:  # Prefect would leave a subflow Running for ever.
            state: Any = Cancelled(message="The flow run that it belongs to was paused.")
            client.set_flow_run_state(flow_run.id, state, force=True)


def advice_after(interrupt: BaseException) -> str:
    """How to continue the work of the current flow run, after `interrupt` has ended it."""
    if isinstance(interrupt, Pause):
        return "It was paused, and goes on from there when it is resumed."
    return how_to_continue(current_flow_run())


@contextlib.contextmanager
def supervised(run: Run) -> Iterator[None]:
    """Record how the run ends, obey the UI, and show the run's warnings in Prefect's logs."""
    close_dead_flow_run(run.store.status.get("flow_run_id"))
    flow_run_id = str(current_flow_run().id)
    with warnings_shown(), run.attempt(flow_run_id), obeying_the_ui(run.workers.stop_flag):
        yield


@contextlib.contextmanager
def in_subflow() -> Iterator[None]:
    """Pass a subflow's cancellation on as our own, which nobody takes for a failure."""
    try:
        yield
    except CancelledRun:
        raise Cancellation from None


@contextlib.contextmanager
def obeying_the_ui(stop_flag: StopFlag | None = None) -> Iterator[None]:
    """Interrupt the block if the current flow run is cancelled, paused or deleted in Prefect.

    The main thread is interrupted by a signal. Any other must check `stop_flag` while it waits.
    """
    flow_run = current_flow_run()
    finished = threading.Event()
    interrupt = MAIN_THREAD.interrupt if in_main_thread() else (stop_flag or StopFlag()).set

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            # A new client loads all root certificates, so one is kept until a call fails.
            with contextlib.suppress(Exception), get_client(sync_client=True) as client:
                request = _request_to_stop(client, flow_run)
                while not request and not finished.wait(_POLL_SECONDS):
                    request = _request_to_stop(client, flow_run)
                if request and not finished.is_set():
                    interrupt(request)
                return

    with MAIN_THREAD.interruptible(*STOPS):
        threading.Thread(target=contextvars.copy_context().run, args=[watch], daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _request_to_stop(client: SyncPrefectClient, flow_run: FlowRun) -> BaseException | None:
    """The interrupt that the server's record of `flow_run` calls for, if any."""
    try:
        state = client.read_flow_run(flow_run.id).state
    except ObjectNotFound:
        return Cancellation()
    if state is None:
        return None
    if not flow_run.deployment_id:
        return Cancellation() if state.is_cancelling() or state.is_cancelled() else None
    if is_paused_in_the_ui(state):
        keep_from_expiring(client, flow_run.id)
        return Pause(state=state)
    return None  # Its runner acts on a Cancel.
