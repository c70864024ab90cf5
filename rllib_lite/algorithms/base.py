"""The `Algorithm` seam: what an algorithm is given, and what it must do."""

from collections.abc import Mapping
from typing import Protocol, SupportsFloat

from rllib_lite.data.batch import Batch


class Experience(Protocol):
    """What an update may read. With `ReplaySettings` or `OfflineSettings` it is `StoredSteps`."""

    def latest(self) -> Batch:
        """This iteration's rows, less those that the filter dropped, on the learner's device."""


class Algorithm(Protocol):
    """Built as `Class(settings, learner)`, where `settings` is an instance of `Class.Settings`.

    Its attributes are its state, which is saved with every checkpoint.
    """

    def update(self, experience: Experience, iteration: int) -> Mapping[str, SupportsFloat]:
        """Improve `learner.policy`, and return the figures for this iteration's metrics."""
