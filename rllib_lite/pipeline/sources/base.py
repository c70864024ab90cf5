"""What every kind of source does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from rllib_lite.agents.base import Sizes, Traits
from rllib_lite.base.spaces import Spaces
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.stages import StageCaller
from rllib_lite.storage.records import Checkpoint, Collected, File, Measured, Persisted, Selection


@dataclass(frozen=True)
class Produced:
    """An iteration's data, and the results of the stages that made it."""

    checkpoint: Checkpoint
    """The state that is to be trained."""
    batches: Sequence[File]
    """What it is to be trained on."""
    collected: Sequence[Collected]
    persisted: Sequence[Persisted]
    selection: Selection
    others: Mapping[str, Measured] = field(default_factory=dict)
    drawn: int = 0
    """Logged steps that count in place of collected ones."""


class Source(Protocol):
    reread: int
    """How many earlier iterations' batches it reads again, which must be sound."""
    planned_steps: int | None
    """The steps that an iteration trains on, unless that depends on the episodes' lengths."""

    def environment(self, known: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        """`known` are the spaces that the run has had so far, if it has begun.

        `columns` are those of a table that its policy, or the one that it starts from, takes.
        """

    def check(self, traits: Traits) -> None:
        """Refuse an environment or a model that it cannot work with."""

    def sizes(self, traits: Traits) -> Sizes:
        """The least memory that its own networks and data take."""

    def produce(self, run: Run, call: StageCaller) -> Produced: ...

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """Begin on the next iteration while this one is flushed and recorded."""
