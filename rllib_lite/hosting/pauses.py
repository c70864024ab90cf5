"""Making Pause do what Prefect's dialog says: the flow run resumes by itself after the given time.

Prefect would fail the flow run at that time instead. So the time is moved to a field of the state
that its server ignores, and `rllib-lite serve` resumes the flow run when the time has come.
"""

from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect import State
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Suspended

_RESUMING = "If rllib-lite serve is running, it resumes this flow run"


def is_paused_in_the_ui(state: State[Any]) -> bool:
    """Whether `state` asks the process to end, so that a new one can go on later."""
    return state.is_paused() and bool(state.state_details.pause_reschedule)


def keep_from_expiring(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    """If the flow run is paused for a limited time, have it resumed and not failed afterwards."""
    state = client.read_flow_run(flow_run_id).state
    if not (state and is_paused_in_the_ui(state) and state.state_details.pause_timeout):
        return
    until = state.state_details.pause_timeout
    message = (
        f"{_RESUMING} at {until.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC. Resume does so at once."
    )
    lasting: State[Any] = Suspended(message=message, state_details={"scheduled_time": until})
    client.set_flow_run_state(flow_run_id, lasting, force=True)


def resume_when_due(client: SyncPrefectClient) -> None:
    """Resume the flow runs that `keep_from_expiring` has marked, and whose time has come."""
    paused = FlowRunFilter.model_validate({"state": {"type": {"any_": ["PAUSED"]}}})
    for flow_run in client.read_flow_runs(flow_run_filter=paused):
        state = flow_run.state
        if not (state and state.message and state.message.startswith(_RESUMING)):
            continue
        until = state.state_details.scheduled_time
        if until and until <= datetime.now(UTC):
            client.resume_flow_run(flow_run.id)
