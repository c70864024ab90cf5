"""The `Algorithm` protocol: what an algorithm is given, and what it must do.

The built-in algorithms and a user's own class implement it alike, and `Trainer` calls them.
"""

from collections.abc import Mapping
from typing import Protocol, SupportsFloat

from rllib_lite.data.batch import Batch


class Experience(Protocol):
    """The data of one update. With `ReplaySettings` or `OfflineSettings` it is `StoredSteps`."""

    def latest(self) -> Batch:
        """This iteration's rows, less those that the filter dropped, on the learner's device."""


class Algorithm(Protocol):
    """A way to update a policy from experience.

    An algorithm is built as `Class(settings, learner)`, where `settings` is an instance of
    `Class.Settings`. Its attributes are its state, which is saved with every checkpoint.
    """

    def update(self, experience: Experience, iteration: int) -> Mapping[str, SupportsFloat]:
        """Improve `learner.policy`, and return this iteration's metrics."""
