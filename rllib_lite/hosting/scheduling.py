"""The deployments' schedules: which of them the schedules file owns, and which ticks run."""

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


def _is_from_a_file(schedule: DeploymentSchedule) -> bool:
    """A file gives its job's name as the slug, and the UI's dialog gives none."""
    given = schedule.parameters
    return given.keys() >= _FROM_A_FILE and schedule.slug == given["name"]


async def follow_file(
    client: PrefectClient, deployment: UUID, schedules: Sequence[DeploymentScheduleCreate]
) -> None:
    """Make the file's schedules those given. Their pauses stay, and so do all other schedules."""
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
    """Keeps scheduled flow runs from piling up. One that a person starts, or retries, waits."""

    def __init__(self, client: PrefectClient, deployments: Mapping[str, UUID]) -> None:
        self._client, self._deployments = client, deployments
        self._since = datetime.now(UTC)

    async def skip_missed(self) -> None:
        while missed := await self._due(self._since):
            for tick in missed:
                await self._skip(tick, "It fell due while nothing was serving.")

    async def thin(self) -> None:
        """Skip a due tick if the same work is going on, or a later tick of it is due too."""
        if not (due := await self._due(datetime.now(UTC))):
            return
        going_on = {
            "deployment_id": {"any_": list(self._deployments.values())},
            "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
        }
        runs = await self._client.read_flow_runs(
            flow_run_filter=FlowRunFilter.model_validate(going_on)
        )
        # What was killed together with an earlier `serve` still looks as if it ran.
        live = [run for run in runs if run.state and run.state.timestamp >= self._since]
        taken, begun = {self._work(run) for run in live}, {run.id for run in live}
        for tick in due:
            if self._work(tick) in taken and tick.id not in begun:
                await self._skip(tick, "Ticks never overlap.")
            taken.add(self._work(tick))

    def _work(self, run: FlowRun) -> object:
        if run.deployment_id == self._deployments["retrain"]:
            return run.parameters.get("name")
        return run.deployment_id, json.dumps(run.parameters, sort_keys=True)

    async def _due(self, by: datetime) -> list[FlowRun]:
        """The latest first."""
        runs = await self._client.get_scheduled_flow_runs_for_deployments(
            list(self._deployments.values()), by
        )
        ticks: list[Any] = [run for run in runs if run.auto_scheduled and not run.run_count]
        return sorted(ticks, key=lambda run: run.next_scheduled_start_time, reverse=True)

    async def _skip(self, tick: FlowRun, why: str) -> None:
        state: Any = Cancelled(name="Skipped", message=why)
        await self._client.set_flow_run_state(tick.id, state)
