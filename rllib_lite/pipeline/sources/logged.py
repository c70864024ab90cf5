"""The `Source` that collects nothing: the learner draws from the run's copy of `offline.data`."""

from rllib_lite.agents.base import Sizes, Traits
from rllib_lite.base.spaces import Spaces
from rllib_lite.config import Config
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.errors import InputError
from rllib_lite.offline import logs_of
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.identity import fingerprint
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources.base import IterationPlan, Produced
from rllib_lite.pipeline.stages import StageCaller
from rllib_lite.storage import Storage
from rllib_lite.storage.records import File, Selection
from rllib_lite.workers.agents import agent_for


class Logged:
    reread = 0
    steps_name = "logged steps drawn"
    filters_every_iteration = False

    def __init__(self, config: Config, offline: OfflineConfig) -> None:
        self._config, self._offline, settings = config, offline, config.algorithm
        self.planned_steps: int | None = (settings.count_updates(0) or 0) * (
            settings.steps_per_update or 0
        )

    def environment(self, known: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        factory = EnvFactory.of_run(self._config)
        if self._config.env.exists:
            if self._offline.observation_space or self._offline.action_space:
                raise InputError(
                    "the environment has spaces of its own; leave those of offline out"
                )
            return factory
        return agent_for(self._config).offline_data.environment(factory, known, columns)

    def digests(self) -> dict[str, str]:
        return {"offline.data": fingerprint([logs.digest() for logs in logs_of(self._offline)])}

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        return agent_for(self._config).offline_data.store(storage, spaces, columns)

    def plan(self) -> IterationPlan:
        steps = self.planned_steps
        return IterationPlan(steps, None, f"{steps:,} steps drawn from offline.data")

    def check(self, traits: Traits) -> None:
        """The data is held to the spaces while it is read."""

    def sizes(self, traits: Traits) -> Sizes:
        return {}

    def produce(self, run: Run, call: StageCaller) -> Produced:
        drawn = self.planned_steps or 0
        return Produced(run.checkpoint, run.data.logs, [], [], Selection(), drawn=drawn)

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """There is nothing to collect."""
