"""The `Source` that plays the policy: collect -> persist -> filter, in one round or more."""

import logging
from collections.abc import Sequence

from rllib_lite.agents.base import Sizes, Traits
from rllib_lite.base.spaces import Spaces, SpaceTree
from rllib_lite.config import Config
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.offline.columns import PolicyColumns
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources.base import IterationPlan, Produced
from rllib_lite.pipeline.stages import Collection, StageCaller, collect, filter, persist
from rllib_lite.storage import Storage
from rllib_lite.storage.records import Collected, File, Persisted, Selection, Trained

_log = logging.getLogger(__name__)


class Rollouts:
    """The source of an online run, which trains on rollouts of its own policy."""

    steps_name = "environment steps"
    filters_every_iteration = True

    def __init__(self, config: Config) -> None:
        self._config = config
        rollout = config.rollout
        self.planned_steps = rollout.envs * rollout.steps if rollout.mode == "steps" else None
        self.reread = config.algorithm.batches_read(rollout.envs * rollout.steps) - 1

    def environment(self, spaces: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        """Return the factory of the environment that `env` describes."""
        return EnvFactory.of_run(self._config)

    def digests(self) -> dict[str, str]:
        """Return no digests, since this source reads no logged data."""
        return {}

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        """Store nothing, since this source reads no logged data."""
        return (), {}

    def plan(self) -> IterationPlan:
        """Describe the steps, or the groups of episodes, that one iteration collects."""
        rollout = self._config.rollout
        if self.planned_steps:
            text = (
                f"{self.planned_steps:,} steps: {rollout.steps} in each of {rollout.envs} "
                "environments, however many episodes that makes"
            )
            return IterationPlan(self.planned_steps, None, text)
        episodes = rollout.groups * rollout.group_size
        text = f"{episodes:,} episodes: {rollout.groups} groups of {rollout.group_size}"
        rounds = self._config.filter.max_rounds if self._config.filter else 1
        if rounds > 1:
            text += f", in each of up to {rounds} rounds"
        return IterationPlan(None, episodes, text)

    def check(self, traits: Traits) -> None:
        """Accept whatever the agent can play, but warn of a run too short for any update."""
        steps = self._config.iterations * (self.planned_steps or 0)
        if steps < self._config.algorithm.steps_before_updates:
            _log.warning(
                "The run ends after %d steps, before algorithm.learning_starts, and so makes no "
                "update. Raise iterations.",
                steps,
            )

    def sizes(self, traits: Traits) -> Sizes:
        """Estimate the memory of the replay buffer's observations, if there is a buffer."""
        space = traits.observation_space
        if space is None or not self.reread:
            return {}
        batches = min(self.reread + 1, self._config.iterations)
        steps = batches * (self.planned_steps or 0)
        size = sum(leaf.empty().nbytes for leaf in SpaceTree(space).leaves)
        return {f"algorithm.replay_steps comes to {steps:,} steps of {size:,} bytes": steps * size}

    def produce(self, run: Run, call: StageCaller) -> Produced:
        """Collect, persist and filter, round after round, until the filter has enough groups."""
        cache = run.cache
        collectors = run.workers.collectors
        learners = run.workers.learners
        checkpoint = run.checkpoint
        problems = run.training_problems
        iteration = checkpoint.next_iteration
        keeps_all = self._config.filter is None
        collected: list[Collected] = []
        persisted: list[Persisted] = []
        selection = Selection(enough=False)
        while not selection.enough:
            round = len(collected)
            collected.append(
                call(collect, iteration, cache, collectors, run.agent, checkpoint, round, problems)
            )
            persisted.append(call(persist, iteration, cache, collectors, collected[-1]))
            batches = [stored.batch for stored in persisted]
            selection = call(filter, iteration, cache, learners, batches, keeps_all)

        # With overlap the next batch uses the present weights, so it can begin before the update.
        if self._config.rollout.overlap and not selection.why_empty:
            self._collect_early(run, collected)
        return Produced(checkpoint, batches, collected, persisted, selection)

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        """Start the next collection, now that the new weights are known."""
        if not outcome.selection.why_empty:  # A run may stop after an iteration that was skipped.
            self._collect_early(run, outcome.collected, outcome.trained)

    def _collect_early(
        self, run: Run, collected: Sequence[Collected], trained: Trained | None = None
    ) -> None:
        """Have the collectors begin on the next batch, as soon as its weights are known.

        Nothing is recorded. The next collect stage makes the same call, and finds it under way.
        """
        next_iteration = collected[-1].iteration + 1
        # Collecting again would write over the files of a stage that is recorded.
        if next_iteration <= self._config.iterations and not run.store.has_recorded(next_iteration):
            checkpoint = run.next_checkpoint(collected, trained).for_collectors()
            run.workers.collectors.send_early(Collection(checkpoint, 0, run.training_problems))
