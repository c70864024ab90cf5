"""`offline.data` for a language model, where it holds example conversations.

This adapts `examples.py` to the `OfflineData` protocol of `agents/base.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rllib_lite.agents.feeds import Feed, UpdateData
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.language.examples import Examples, import_examples
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.problems.table import ProblemTable
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import HELD_OUT
from rllib_lite.storage.records import Checkpoint, File, Selection

if TYPE_CHECKING:
    from rllib_lite.algorithms.learner import Learner
    from rllib_lite.language.policy import LanguagePolicy


class ExampleConversations:
    """The `OfflineData` of a language model."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def environment(
        self, factory: EnvFactory, spaces: Spaces | None, columns: PolicyColumns
    ) -> EnvFactory:
        """Return `factory` as it is. A language model has no spaces, so it needs no stand-in."""
        return factory

    def store(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Check the examples and copy them into the run. Returns their files, and no columns."""
        return import_examples(storage, self._config), {}

    def feed(self, storage: Storage, learner: Learner[LanguagePolicy]) -> Feed:
        """What gives the learner each iteration's examples."""
        return _ExampleFeed(self._config, storage, learner.policy)


class _ExampleFeed:
    """A `Feed` of example conversations. It opens each stored table once."""

    def __init__(self, config: Config, storage: Storage, policy: LanguagePolicy) -> None:
        self._config = config
        self._storage = storage
        self._policy = policy
        self._tables: dict[File, ProblemTable] = {}

    def read(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> UpdateData:
        """The examples of the iteration that follows `checkpoint`, from the tables in `batches`."""
        training = [self._table(file) for file in batches if not file.path.startswith(HELD_OUT)]
        held_out = [self._table(file) for file in batches if file.path.startswith(HELD_OUT)]
        iteration = checkpoint.next_iteration
        examples = Examples(self._policy.chat_setup, self._config, training, held_out, iteration)
        return UpdateData(None, examples, {})

    def _table(self, file: File) -> ProblemTable:
        if file not in self._tables:
            self._tables[file] = ProblemTable(self._storage.fetch(file))
        return self._tables[file]
