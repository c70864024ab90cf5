"""The `Feed` protocol: on a learner, a feed reads each update's data from the run's files.

That may be the latest rollouts, a replay buffer, or the logs of an offline run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rllib_lite.storage.records import Checkpoint, File, Metrics, Selection

if TYPE_CHECKING:
    from rllib_lite.data.batch import Batch


class UpdateData(NamedTuple):
    """The data of one update."""

    collected: Batch | None
    """This iteration's rollouts, less those that the filter dropped."""
    stored: Any
    """What the algorithm gets as its `experience`, if that is more than `collected`."""
    metrics: Metrics
    """What the feed adds to the iteration's metrics."""


class Feed(Protocol):
    """Gives each update its data."""

    def read(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> UpdateData:
        """The data for one update. Iterations come in order, but the first may be any.

        Args:
            checkpoint: The checkpoint that the update starts from.
            batches: The files with this iteration's data.
            selection: The filter's verdicts on the groups in those files.
        """
