"""How a control run reads `offline.data`: as logged steps.

The package `offline` reads the user's files, and `logged_feed.py` gives the stored steps to the
learner. This module joins both to the `OfflineData` protocol of `agents/base.py`.
"""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, cast

from rllib_lite.agents.feeds import Feed
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import OfflineSettings
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.envs.absent import AbsentEnv
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.offline import columns_of, logs_of
from rllib_lite.offline.base import LogRequirements
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File

if TYPE_CHECKING:
    from rllib_lite.algorithms.learner import Learner
    from rllib_lite.policies.policy import Policy


class LoggedSteps:
    """The `OfflineData` of a network from observations to actions."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def environment(
        self, factory: EnvFactory, spaces: Spaces | None, columns: PolicyColumns
    ) -> EnvFactory:
        """A factory of environments that cannot be played, but have the policy's spaces.

        Unless `spaces` are given, they are those of `evaluation.env`. If there is none, or if
        `offline.action_space` is set, they come from the logs.
        """
        if spaces is None and factory.for_evaluation and not self._offline.action_space:
            spaces = factory.for_evaluation.spaces()
        if spaces is None:
            spaces = logs_of(self._offline, columns)[0].spaces()
        return dataclasses.replace(factory, source=partial(AbsentEnv, spaces))

    def store(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Check the logs and copy them into the run. Returns the files, and the columns read."""
        from rllib_lite.offline.importing import import_logs  # Imports torch.

        config = self._config
        if spaces is None:  # The trial could not make the environment. This raises the reason.
            spaces = EnvFactory.of_run(config).spaces()
        needs_rewards = config.algorithm.reads_rewards or config.filter is not None
        read_columns = columns_of(self._offline, columns)
        wanted = LogRequirements(
            spaces, config.env.action_mask, needs_rewards, config.guesses_action_space
        )
        return import_logs(storage, self._offline, wanted, read_columns), read_columns

    def feed(self, storage: Storage, learner: Learner[Policy]) -> Feed:
        """The feed that loads the stored logs into a replay buffer."""
        from rllib_lite.control.logged_feed import LoggedFeed  # Imports torch.

        settings = cast(OfflineSettings, self._config.algorithm)
        return LoggedFeed(self._config, settings, self._offline, storage, learner)

    @property
    def _offline(self) -> OfflineConfig:
        assert self._config.offline is not None
        return self._config.offline
