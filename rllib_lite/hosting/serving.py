"""The body of `rllib-lite serve`: registering the deployments, and running their flow runs.

Prefect's `Runner` starts a process for each flow run that is due. Beside it, background tasks skip
overlapping ticks, print a line when a flow run starts or ends, and do the `housekeeping`.
"""

import asyncio
import contextlib
import contextvars
import logging
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner

from rllib_lite.hosting.housekeeping import keep_house
from rllib_lite.hosting.scheduling import Ticks, follow_file

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
_VERSION = "rllib-lite 2"
"""Our deployments' version. One of another was paused by the end of `serve`, not by a person."""
_SET_IN_THE_UI = {"schedules", "tags", "concurrency_limit", "concurrency_options"}
"""The fields of a deployment that registering it again must leave alone."""


def serve(
    flows: Sequence[Flow[..., Any]],
    schedules: Sequence[DeploymentScheduleCreate],
    limit: int,
    ready: Callable[[], None],
) -> None:
    """Serve until SIGINT or SIGTERM, which cancel the flow runs that are going on.

    Args:
        flows: Each becomes a deployment of the same name.
        schedules: The schedules file's entries, for the retrain deployment.
        limit: The most flow runs at a time.
        ready: Is called once the runner has started. From then on, a signal ends it gracefully.
    """
    asyncio.run(_serve(flows, schedules, limit, ready))


async def _serve(
    flows: Sequence[Flow[..., Any]],
    schedules: Sequence[DeploymentScheduleCreate],
    limit: int,
    ready: Callable[[], None],
) -> None:
    # With no prefetch, a tick is taken up when it is due and can still be skipped until then.
    runner = Runner(
        "rllib-lite", _POLL_SECONDS, prefetch_seconds=0, limit=limit, pause_on_shutdown=False
    )
    async with get_client() as client:
        ids = {}
        for flow in flows:
            deployment = await _deployment(client, flow)
            ids[flow.name] = await runner.aadd_deployment(deployment)
        await follow_file(client, ids["retrain"], schedules)
        ticks = Ticks(client, ids)
        await ticks.skip_missed()
        signal.signal(signal.SIGINT, runner.handle_sigterm)  # The runner takes SIGTERM itself.
        background = [
            asyncio.create_task(_call_once_started(runner, ready)),
            asyncio.create_task(_keep_thinning(ticks)),
            asyncio.create_task(_log_state_changes(client, list(ids.values()))),
        ]
        stopped = threading.Event()
        arguments = [keep_house, stopped]
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        try:
            await runner.start()
        finally:
            stopped.set()
            for task in background:
                task.cancel()


async def _deployment(client: PrefectClient, flow: Flow[..., Any]) -> RunnerDeployment:
    """The deployment of `flow`, with all that was set on it in the UI."""
    # Written out, so that every flow run records all of them, and its page shows them.
    parameters = {name: field["default"] for name, field in flow.parameters.properties.items()}
    paused = False
    with contextlib.suppress(ObjectNotFound):
        old = await client.read_deployment_by_name(f"{flow.name}/{flow.name}")
        parameters |= {name: old.parameters[name] for name in parameters.keys() & old.parameters}
        paused = old.paused and old.version == _VERSION
        if paused:
            _log.warning("The schedules of %s are paused. Turn them on in the UI.", flow.name)
    deployment = RunnerDeployment.from_flow(
        flow,
        flow.name,
        version=_VERSION,
        parameters=parameters,
        paused=paused,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    deployment.model_fields_set.difference_update(_SET_IN_THE_UI)  # What is unset is left alone.
    return deployment


async def _call_once_started(runner: Runner, ready: Callable[[], None]) -> None:
    while not runner.started:
        await asyncio.sleep(0.05)
    ready()


async def _keep_thinning(ticks: Ticks) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS / 2)
        with contextlib.suppress(Exception):  # The runner reports a server that is away.
            await ticks.thin()


async def _log_state_changes(client: PrefectClient, ids: list[UUID]) -> None:
    """Log a line for each flow run of the deployments `ids` that starts or ends."""
    last_states: dict[UUID, object] | None = None  # The first poll only takes stock.
    begun = {"deployment_id": {"any_": ids}, "start_time": {"is_null_": False}}
    while True:
        with contextlib.suppress(Exception):
            runs = await client.read_flow_runs(
                flow_run_filter=FlowRunFilter.model_validate(begun),
                sort=FlowRunSort.START_TIME_DESC,
                limit=10,
            )
            for run in reversed(runs):
                if (
                    run.state
                    and last_states is not None
                    and last_states.get(run.id) != run.state_name
                ):
                    reason = f": {run.state.message}" if run.state.message else ""
                    _log.info("%s  %s%s", run.name, run.state_name, reason, extra={"news": True})
            last_states = {run.id: run.state_name for run in runs}
        await asyncio.sleep(2 * _POLL_SECONDS)
