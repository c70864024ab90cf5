"""A feed gives each update its data, from the files of the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rllib_lite.storage.records import Checkpoint, File, Metrics, Selection

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch


class Fed(NamedTuple):
    """The data of one update."""

    collected: Batch | None
    """This iteration's rollouts, less those that the filter dropped."""
    stored: Any
    """What the algorithm gets as its `experience`, if that is more than `collected`."""
    metrics: Metrics


class Feed(Protocol):
    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        """The data for the update after `checkpoint`. Iterations come in order, from any."""
