"""Registering the deployments and their schedules, and running what the server hands out."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import Flow, get_client
from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.runner import Runner
from prefect.server.schemas.schedules import CronSchedule as ServersCronSchedule
from prefect.states import Cancelled

from rllib_lite.config.schedules import Promotion, Schedule
from rllib_lite.errors import InputError
from rllib_lite.pipeline.identity import runs_folder
from rllib_lite.storage.lock import is_locked

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
# Intervals count from here, so that a restart does not put the next tick off.
_ANCHOR = datetime(2024, 1, 1, tzinfo=UTC)


def prefect_schedule(schedule: Schedule) -> DeploymentScheduleCreate:
    clock: IntervalSchedule | CronSchedule
    if schedule.interval:
        clock = IntervalSchedule(interval=schedule.interval, anchor_date=_ANCHOR, timezone="UTC")
    else:
        try:
            # Prefect would read a sixth field as seconds, where other schedulers have them first.
            if not (cron := schedule.cron or "").startswith("@") and len(cron.split()) != 5:
                raise ValueError
            clock = CronSchedule(cron=cron, timezone=schedule.timezone)
            # A day such as 30 February passes that check, and fails only in the scheduler.
            asyncio.run(ServersCronSchedule(cron=cron).get_dates(n=1))
        except ValueError:
            raise InputError(
                f"the schedule {schedule.name} has the cron {schedule.cron!r}; give minute, hour, "
                'day, month and weekday, such as "0 2 * * *"'
            ) from None
    parameters = schedule.model_dump(
        mode="json", include={"name", "overrides", *Promotion.model_fields}
    )
    parameters |= {"config_path": schedule.config, "keep_runs": schedule.keep_runs or 0}
    return DeploymentScheduleCreate(schedule=clock, parameters=parameters, slug=schedule.name)


def serve(
    flows: Sequence[Flow[..., Any]],
    schedules: Sequence[DeploymentScheduleCreate],
    limit: int,
    ready: Callable[[], None],
) -> None:
    """Until SIGINT or SIGTERM, which cancel the flow runs that are going on."""
    asyncio.run(_serve(flows, schedules, limit, ready))


async def _serve(
    flows: Sequence[Flow[..., Any]],
    schedules: Sequence[DeploymentScheduleCreate],
    limit: int,
    ready: Callable[[], None],
) -> None:
    # With no prefetch, a tick is taken up when it is due and can still be skipped until then.
    runner = Runner("rllib-lite", _POLL_SECONDS, prefetch_seconds=0, limit=limit)
    ids = {}
    for flow in flows:
        deployment = RunnerDeployment.from_flow(
            flow, flow.name, entrypoint_type=EntrypointType.MODULE_PATH
        )
        ids[flow.name] = await runner.aadd_deployment(deployment)
    async with get_client() as client:
        await _replace_schedules(client, ids["retrain"], schedules)
        signal.signal(signal.SIGINT, runner.handle_sigterm)  # The runner takes SIGTERM itself.
        chores = _thin_ticks(client, ids["retrain"]), _tell_news(client, list(ids.values()))
        background = [asyncio.create_task(chore) for chore in chores]
        ready()
        try:
            await runner.start()
        finally:
            for chore in background:
                chore.cancel()


async def _replace_schedules(
    client: PrefectClient, deployment: UUID, schedules: Sequence[DeploymentScheduleCreate]
) -> None:
    for old in await client.read_deployment_schedules(deployment):
        await client.delete_deployment_schedule(deployment, old.id)
    if schedules:
        await client.create_deployment_schedules(deployment, list(schedules))


async def _thin_ticks(client: PrefectClient, deployment: UUID) -> None:
    """Skip a due tick if its job is running or a later one is due too, so that none pile up."""
    while True:
        await asyncio.sleep(_POLL_SECONDS / 2)
        with contextlib.suppress(Exception):  # The runner reports a server that is away.
            now, seen = datetime.now(UTC), set()
            due = await client.get_scheduled_flow_runs_for_deployments([deployment], now)
            for tick in sorted(due, key=lambda run: run.next_scheduled_start_time or now)[::-1]:
                # One that a person started, or retries, waits its turn.
                if tick.auto_scheduled and not tick.run_count:
                    name = tick.parameters.get("name", "")
                    if name in seen or is_locked(runs_folder() / name):
                        state: Any = Cancelled(name="Skipped", message="Ticks never overlap.")
                        await client.set_flow_run_state(tick.id, state)
                    seen.add(name)


async def _tell_news(client: PrefectClient, ids: list[UUID]) -> None:
    """A line for each flow run that starts or ends."""
    told: dict[UUID, object] | None = None
    begun = {"deployment_id": {"any_": ids}, "start_time": {"is_null_": False}}
    while True:
        with contextlib.suppress(Exception):
            runs = await client.read_flow_runs(
                flow_run_filter=FlowRunFilter.model_validate(begun),
                sort=FlowRunSort.START_TIME_DESC,
                limit=10,
            )
            for run in reversed(runs):
                if run.state and told is not None and told.get(run.id) != run.state_name:
                    why = f": {run.state.message}" if run.state.message else ""
                    _log.info("%s  %s%s", run.name, run.state_name, why, extra={"news": True})
            told = {run.id: run.state_name for run in runs}
        await asyncio.sleep(2 * _POLL_SECONDS)
