"""The `Source` protocol: how the training loop gets each iteration's data.

The loop calls `produce` and `look_ahead`. The other methods serve the checks made before a run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rllib_lite.agents.base import Sizes, Traits
from rllib_lite.base.spaces import Spaces
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.stages import StageCaller
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Checkpoint, Collected, File, Measured, Persisted, Selection


@dataclass(frozen=True)
class Produced:
    """An iteration's data, and the results of the stages that made it."""

    checkpoint: Checkpoint
    """The state that is to be trained."""
    batches: Sequence[File]
    """The batches to train on."""
    collected: Sequence[Collected]
    persisted: Sequence[Persisted]
    selection: Selection
    others: Mapping[str, Measured] = field(default_factory=dict)
    """The results of the source's additional stages, by stage."""
    drawn: int = 0
    """The steps drawn from offline data, which count in place of collected ones."""


class IterationPlan(NamedTuple):
    """What one iteration gathers. A count is None if it depends on the episodes' lengths."""

    steps: int | None
    episodes: int | None
    text: str


class Source(Protocol):
    """Where a run's training data comes from. `source_for` chooses the kind."""

    reread: int
    """How many earlier iterations' batches an iteration reads again, which must therefore be
    sound."""
    planned_steps: int | None
    """The steps that an iteration trains on, unless that depends on the episodes' lengths."""
    steps_name: str
    """What the run's count of steps is called on a chart."""
    filters_every_iteration: bool
    """Whether a filter chooses anew in each iteration, and not once for the run."""

    def environment(self, spaces: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        """Return the factory of the run's environment.

        Args:
            spaces: The spaces that the run has had so far, if it has begun.
            columns: The columns of a table that its policy, or the one it starts from, takes.
        """

    def digests(self) -> dict[str, str]:
        """The digests of the user's data that the source reads, by the setting that names it."""

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Copy any logged data into the run. Returns its files, and the columns that were read."""

    def plan(self) -> IterationPlan:
        """What one iteration gathers, for `--dry-run`."""

    def check(self, traits: Traits) -> None:
        """Refuse an environment or a model that the source cannot work with."""

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that the source's own networks and data take."""

    def produce(self, run: Run, call: StageCaller) -> Produced:
        """Run the stages that make the next iteration's data, each through `call`."""

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """Begin on the next iteration while this one is flushed and recorded."""
