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
    """The source of an offline run. It has no stages of its own."""

    reread = 0
    steps_name = "logged steps drawn"
    filters_every_iteration = False

    def __init__(self, config: Config, offline: OfflineConfig) -> None:
        self._config = config
        self._offline = offline
        # An offline algorithm's number of updates does not depend on a batch's size.
        updates = config.algorithm.count_updates(0) or 0
        steps_per_update = config.algorithm.steps_per_update or 0
        self.planned_steps: int | None = updates * steps_per_update

    def environment(self, spaces: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        """Return the factory of `env`, or without an environment the one that the agent derives."""
        factory = EnvFactory.of_run(self._config)
        if self._config.env.exists:
            if self._offline.observation_space or self._offline.action_space:
                raise InputError(
                    "the environment has spaces of its own; leave those of offline out"
                )
            return factory
        return agent_for(self._config).offline_data.environment(factory, spaces, columns)

    def digests(self) -> dict[str, str]:
        """Return one digest for all entries of `offline.data`."""
        return {"offline.data": fingerprint([logs.digest() for logs in logs_of(self._offline)])}

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Copy `offline.data` into the run. Returns its files, and the columns that were read."""
        return agent_for(self._config).offline_data.store(storage, spaces, columns)

    def plan(self) -> IterationPlan:
        """Describe the steps that one iteration draws."""
        steps = self.planned_steps
        return IterationPlan(steps, None, f"{steps:,} steps drawn from offline.data")

    def check(self, traits: Traits) -> None:
        """Check nothing: the data is checked against the spaces while it is read."""

    def sizes(self, traits: Traits) -> Sizes:
        """Return no estimate: `offline.memory_mib` bounds the data in memory."""
        return {}

    def produce(self, run: Run, call: StageCaller) -> Produced:
        """Hand all of the run's logs to the train stage."""
        return Produced(
            checkpoint=run.checkpoint,
            batches=run.data.logs,
            collected=[],
            persisted=[],
            selection=Selection(),
            drawn=self.planned_steps or 0,
        )

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """There is nothing to collect."""
