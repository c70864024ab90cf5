"""Keeping the ranking of all finished runs, which is one Markdown artifact on the Prefect server.

Each run adds its entry as an artifact of its own, with no key and no flow run, which the UI lists
nowhere. So runs that end at the same time cannot overwrite each other's entries.
`reports/ranking.py` makes the table from them.
"""

import itertools
import json
from collections.abc import Callable, Collection
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.client.schemas.objects import Artifact
from prefect.client.schemas.sorting import ArtifactSort

from rllib_lite.reports import links
from rllib_lite.reports.ranking import VERSION, Entry, ranking_page
from rllib_lite.storage.layout import JOURNAL
from rllib_lite.storage.places import Place, inside, place

KEY = "rllib-lite-ranking"
_ENTRY_TYPE = "rllib-lite-ranking-entry"
_ENTRIES = ArtifactFilter.model_validate({"type": {"any_": [_ENTRY_TYPE]}})
_DESCRIPTION = "The finished runs of each environment, the best first."
PAGE_SIZE = 200
"""The most objects that a Prefect server gives in one answer."""


def ranking_id(client: SyncPrefectClient) -> UUID:
    """The id of the ranking's artifact, which is created if there is none."""
    return _ranking(client).id


def _ranking(client: SyncPrefectClient) -> Artifact:
    with_key = ArtifactFilter.model_validate({"key": {"any_": [KEY]}})
    while True:
        rankings = client.read_artifacts(artifact_filter=with_key, sort=ArtifactSort.CREATED_DESC)
        if rankings:
            return rankings[-1]  # If two runs have each created one, both take the older.
        empty = ranking_page([])
        client.create_artifact(
            ArtifactCreate(key=KEY, type="markdown", data=empty, description=_DESCRIPTION)
        )


def add_entry(client: SyncPrefectClient, entry: Entry) -> None:
    """Store `entry`. The next `update_ranking` shows it."""
    client.create_artifact(ArtifactCreate(type=_ENTRY_TYPE, data=json.dumps(entry)))


def remove_entries(client: SyncPrefectClient, is_outdated: Callable[[Entry], bool]) -> None:
    """Take the runs out of the ranking whose entry `is_outdated`."""
    outdated = [
        entry_id for entry_id, entry in stored_entries(client).items() if is_outdated(entry)
    ]
    for entry_id in outdated:
        client.delete_artifact(entry_id)
    if outdated:
        update_ranking(client)


def remove_pruned_runs(client: SyncPrefectClient, folder: Place) -> None:
    """Take the runs out of the ranking that were in `folder`, and are no longer there."""

    def is_pruned(entry: Entry) -> bool:
        run_dir = place(entry["run_dir"])
        return inside(run_dir, folder) is not None and not (run_dir / JOURNAL).is_file()

    remove_entries(client, is_pruned)


def update_ranking(client: SyncPrefectClient) -> None:
    """Make the table from the stored entries, and forget those whose flow run has been deleted."""
    artifact_id = ranking_id(client)
    while True:
        stored = stored_entries(client)
        entries = [entry for entry in stored.values() if entry["version"] == VERSION]
        page = ranking_page(entries)
        deleted = _deleted_among(client, links.flow_runs_in(page))
        for entry_id, entry in stored.items():
            if entry["flow_run_id"] in deleted:
                client.delete_artifact(entry_id)
        if deleted:
            continue
        client.update_artifact(artifact_id, ArtifactUpdate(data=page))
        # A run that has ended in the meantime may have written its table just before ours.
        if not client.read_artifacts(artifact_filter=_ENTRIES, offset=len(stored), limit=1):
            return


def shows_a_deleted_run(client: SyncPrefectClient) -> bool:
    """Whether the table links to a flow run that is gone. This is quicker than updating it."""
    return bool(_deleted_among(client, links.flow_runs_in(str(_ranking(client).data))))


def stored_entries(client: SyncPrefectClient) -> dict[UUID, Entry]:
    """All entries, by the id of the artifact that holds each."""
    entries: dict[UUID, Entry] = {}
    for offset in itertools.count(0, PAGE_SIZE):
        artifacts = client.read_artifacts(
            artifact_filter=_ENTRIES, sort=ArtifactSort.ID_DESC, offset=offset, limit=PAGE_SIZE
        )
        for artifact in artifacts:
            entries[artifact.id] = json.loads(str(artifact.data))
        if len(artifacts) < PAGE_SIZE:
            break
    return entries


def _deleted_among(client: SyncPrefectClient, flow_run_ids: Collection[str]) -> set[str]:
    """The ids among `flow_run_ids` of the flow runs that have been deleted."""
    if not flow_run_ids:
        return set()
    with_ids = FlowRunFilter.model_validate({"id": {"any_": list(flow_run_ids)}})
    remaining = client.count_flow_runs(flow_run_filter=with_ids)
    if remaining == len(flow_run_ids):
        return set()
    deleted = set(flow_run_ids)
    for offset in range(0, remaining, PAGE_SIZE):
        flow_runs = client.read_flow_runs(flow_run_filter=with_ids, offset=offset, limit=PAGE_SIZE)
        deleted -= {str(flow_run.id) for flow_run in flow_runs}
    return deleted
