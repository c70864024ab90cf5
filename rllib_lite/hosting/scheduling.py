"""The deployments' schedules under `rllib-lite serve`.

`follow_file` keeps the retrain deployment's schedules equal to the user's schedules file. `Ticks`
skips scheduled flow runs (ticks) that were missed or would overlap, which Prefect would queue.
"""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.server.schemas.schedules import CronSchedule as ServersCronSchedule
from prefect.states import Cancelled

from rllib_lite.config.schedules import Promotion, Schedule
from rllib_lite.errors import InputError

_log = logging.getLogger(__name__)
# Intervals count from here, so that a restart does not put the next tick off.
_ANCHOR = datetime(2024, 1, 1, tzinfo=UTC)
_FROM_A_FILE = {"name", "config_path", "overrides", "confidence", "keep_runs"}
"""Parameters that every schedule from a schedules file sets."""


def prefect_schedule(schedule: Schedule) -> DeploymentScheduleCreate:
    """An entry of the schedules file, as a schedule of the retrain deployment."""
    clock: IntervalSchedule | CronSchedule
    if schedule.interval:
        clock = IntervalSchedule(interval=schedule.interval, anchor_date=_ANCHOR, timezone="UTC")
    else:
        clock = _cron_schedule(schedule)
    parameters = schedule.model_dump(
        mode="json", include={"name", "overrides", *Promotion.model_fields}
    )
    parameters |= {"config_path": schedule.config, "keep_runs": schedule.keep_runs or 0}
    return DeploymentScheduleCreate(schedule=clock, parameters=parameters, slug=schedule.name)


def _cron_schedule(schedule: Schedule) -> CronSchedule:
    cron = schedule.cron or ""
    try:
        # Prefect would read a sixth field as seconds, where other schedulers have them first.
        if not cron.startswith("@") and len(cron.split()) != 5:
            raise ValueError
        clock = CronSchedule(cron=cron, timezone=schedule.timezone)
        # A day such as 30 February passes that check, and fails only in the scheduler.
        asyncio.run(ServersCronSchedule(cron=cron).get_dates(n=1))
    except ValueError:
        raise InputError(
            f"the schedule {schedule.name} has the cron {schedule.cron!r}; give minute, hour, "
            'day, month and weekday, such as "0 2 * * *"'
        ) from None
    return clock


def _is_from_a_file(schedule: DeploymentSchedule) -> bool:
    """A file gives its job's name as the slug, and the UI's dialog gives none."""
    parameters = schedule.parameters
    return parameters.keys() >= _FROM_A_FILE and schedule.slug == parameters["name"]


async def follow_file(
    client: PrefectClient, deployment: UUID, schedules: Sequence[DeploymentScheduleCreate]
) -> None:
    """Create, update and delete the schedules that came from a file, until they are `schedules`.

    A schedule that was paused stays paused. Schedules that were made in the UI are left alone.
    """
    wanted = {schedule.slug: schedule for schedule in schedules}
    for old in await client.read_deployment_schedules(deployment):
        new = wanted.pop(old.slug, None)
        if not _is_from_a_file(old):
            if new:
                _log.warning(
                    "The schedule %s was not made by a schedules file, and stays as it is. To "
                    "use the file's entry of that name, delete it in the UI and start again.",
                    old.slug,
                )
        elif new:
            await client.update_deployment_schedule(
                deployment, old.id, schedule=new.schedule, parameters=new.parameters
            )
            if not old.active:
                _log.warning("The schedule %s is paused. Turn it on in the UI.", old.slug)
        else:
            await client.delete_deployment_schedule(deployment, old.id)
            _log.warning("The schedule %s is removed, since no schedules file has it.", old.slug)
    if wanted:
        await client.create_deployment_schedules(deployment, list(wanted.values()))


class Ticks:
    """Keeps scheduled flow runs from piling up. One that a person starts or retries is not skipped.

    `deployments` has the id of each deployment, by its name.
    """

    def __init__(self, client: PrefectClient, deployments: Mapping[str, UUID]) -> None:
        self._client = client
        self._deployments = deployments
        self._serving_since = datetime.now(UTC)

    async def skip_missed(self) -> None:
        """Skip every tick that fell due before serving began."""
        while True:
            missed = await self._due(self._serving_since)
            if not missed:
                return
            for tick in missed:
                await self._skip(tick, "It fell due while nothing was serving.")

    async def thin(self) -> None:
        """Skip a due tick if the same work is going on, or a later tick of it is due too."""
        due = await self._due(datetime.now(UTC))
        if not due:
            return
        running = await self._running()
        running_ids = {run.id for run in running}
        claimed_work = {self._work_of(run) for run in running}
        for tick in due:
            work = self._work_of(tick)
            if work in claimed_work and tick.id not in running_ids:
                await self._skip(tick, "Ticks never overlap.")
            claimed_work.add(work)

    def _work_of(self, run: FlowRun) -> object:
        """A key that is equal for flow runs that must not overlap."""
        if run.deployment_id == self._deployments["retrain"]:
            return run.parameters.get("name")
        return run.deployment_id, json.dumps(run.parameters, sort_keys=True)

    async def _running(self) -> list[FlowRun]:
        unfinished = {
            "deployment_id": {"any_": list(self._deployments.values())},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
        runs = await self._client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(unfinished)
        )
        # What was killed together with an earlier `serve` still looks as if it ran.
        return [run for run in runs if run.state and run.state.timestamp >= self._serving_since]

    async def _due(self, by: datetime) -> list[FlowRun]:
        """The ticks that are due by that time and have never run, the latest first."""
        runs = await self._client.get_scheduled_flow_runs_for_deployments(
            list(self._deployments.values()), by
        )
        ticks: list[Any] = [run for run in runs if run.auto_scheduled and not run.run_count]
        return sorted(ticks, key=lambda run: run.next_scheduled_start_time, reverse=True)

    async def _skip(self, tick: FlowRun, reason: str) -> None:
        state: Any = Cancelled(name="Skipped", message=reason)
        await self._client.set_flow_run_state(tick.id, state)
