"""One flow run's page in the Prefect UI: its artifacts, and the tags that give its outcome."""

import json
from collections.abc import Sequence
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter

from rllib_lite.hosting.pages.ranking import ranking_id, remove_entries
from rllib_lite.reports import links, markdown
from rllib_lite.reports.artifacts import Card, Cards

_TAGS_LABEL = "rllib-lite.outcome"
"""The label that says which of a flow run's tags are ours, and not a person's."""
_SUMMARIES = ("summary", "evaluation")
"""The keys of the artifacts that link to the ranking."""


def has_outcome(flow_run: FlowRun) -> bool:
    """Whether `flow_run` has been tagged with how it came out."""
    return _TAGS_LABEL in flow_run.labels


def _outcome_tags(flow_run: FlowRun) -> list[str]:
    return json.loads(str(flow_run.labels.get(_TAGS_LABEL, "[]")))


class Page:
    """The page of the flow run `flow_run_id`. It has one artifact for each key."""

    def __init__(self, client: SyncPrefectClient, flow_run_id: UUID) -> None:
        self.client = client
        self.flow_run_id = flow_run_id
        of_this_run = ArtifactFilter.model_validate({"flow_run_id": {"any_": [flow_run_id]}})
        existing = client.read_artifacts(artifact_filter=of_this_run)
        self.artifact_ids = {artifact.key: artifact.id for artifact in existing}
        self._link_to_ranking = ""

    def show(self, cards: Cards) -> None:
        """Create each artifact, or replace the one that has its key."""
        for key, card in cards.items():
            kind, data = self._kind_and_data(key, card)
            if key in self.artifact_ids:
                update = ArtifactUpdate(data=data, description=card.description)
                self.client.update_artifact(self.artifact_ids[key], update)
                continue
            new = ArtifactCreate(
                key=key,
                type=kind,
                data=data,
                description=card.description,
                flow_run_id=self.flow_run_id,
            )
            self.artifact_ids[key] = self.client.create_artifact(new).id

    def _kind_and_data(self, key: str, card: Card) -> tuple[str, object]:
        if isinstance(card.data, list):
            return "table", json.dumps(card.data)
        if not isinstance(card.data, str):
            return "progress", card.data
        if key not in _SUMMARIES:
            return "markdown", card.data
        if not self._link_to_ranking:
            address = links.artifact(ranking_id(self.client))
            self._link_to_ranking = markdown.link("All runs, ranked", address)
        return "markdown", f"{self._link_to_ranking}\n\n{card.data}"

    def tag(self, tags: Sequence[str]) -> None:
        """Show `tags` in the list of runs, in place of those that an earlier attempt has left.

        A state with a name of its own would show there too, but automations and filters that look
        for Completed would then miss the run.
        """
        flow_run = self.client.read_flow_run(self.flow_run_id)
        earlier = _outcome_tags(flow_run)
        if not (earlier or tags):
            return
        kept = [tag for tag in flow_run.tags if tag not in earlier]
        added = [tag for tag in tags if tag not in kept]
        self.client.update_flow_run_labels(self.flow_run_id, {_TAGS_LABEL: json.dumps(added)})
        self.client.update_flow_run(self.flow_run_id, tags=[*added, *kept])

    def clear(self) -> None:
        """Take back all that an earlier attempt of this flow run has shown."""
        if not self.artifact_ids:
            self._drop_copied_tags()
            return
        self.tag(())
        remove_entries(self.client, lambda entry: entry["flow_run_id"] == str(self.flow_run_id))
        while self.artifact_ids:
            _, artifact_id = self.artifact_ids.popitem()
            self.client.delete_artifact(artifact_id)

    def _drop_copied_tags(self) -> None:
        """Prefect's "Copy to new run" gives the new flow run the old one's outcome too."""
        tags = self.client.read_flow_run(self.flow_run_id).tags
        candidates = [tag for tag in tags if tag != "auto-scheduled"]
        if not candidates:
            return
        sharing = FlowRunFilter.model_validate({"tags": {"any_": candidates}})
        copied: set[str] = set()
        for other in self.client.read_flow_runs(flow_run_filter=sharing):
            copied.update(_outcome_tags(other))
        if copied.intersection(tags):
            kept = [tag for tag in tags if tag not in copied]
            self.client.update_flow_run(self.flow_run_id, tags=kept)
