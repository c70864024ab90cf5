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
    steps_name = "environment steps"
    filters_every_iteration = True

    def __init__(self, config: Config) -> None:
        rollout, self._config = config.rollout, config
        self.planned_steps = rollout.envs * rollout.steps if rollout.mode == "steps" else None
        self.reread = config.algorithm.batches_read(rollout.envs * rollout.steps) - 1

    def environment(self, known: Spaces | None, columns: PolicyColumns) -> EnvFactory:
        return EnvFactory.of_run(self._config)

    def digests(self) -> dict[str, str]:
        return {}

    def store_logs(
        self, storage: Storage, spaces: Spaces | None, columns: PolicyColumns | None
    ) -> tuple[tuple[File, ...], dict[str, list[str]]]:
        return (), {}

    def plan(self) -> IterationPlan:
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
        """Whatever the agent can play will do, but a run that is too short gets a warning."""
        steps = self._config.iterations * (self.planned_steps or 0)
        if steps < self._config.algorithm.steps_before_updates:
            _log.warning(
                "The run ends after %d steps, before algorithm.learning_starts, and so makes no "
                "update. Raise iterations.",
                steps,
            )

    def sizes(self, traits: Traits) -> Sizes:
        space, batches = traits.observation_space, min(self.reread + 1, self._config.iterations)
        if space is None or not self.reread:
            return {}
        steps = batches * (self.planned_steps or 0)
        size = sum(leaf.empty().nbytes for leaf in SpaceTree(space).leaves)
        return {f"algorithm.replay_steps comes to {steps:,} steps of {size:,} bytes": steps * size}

    def produce(self, run: Run, call: StageCaller) -> Produced:
        cache, collectors, learners = run.cache, run.workers.collectors, run.workers.learners
        checkpoint, problems = run.checkpoint, run.training_problems
        iteration, keeps_all = checkpoint.next_iteration, self._config.filter is None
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
        if self._config.rollout.overlap and not selection.why_empty:
            self._collect_early(run, collected)
        return Produced(checkpoint, batches, collected, persisted, selection)

    def look_ahead(self, run: Run, outcome: Outcome) -> None:
        if not outcome.selection.why_empty:  # A run may stop after an iteration that was skipped.
            self._collect_early(run, outcome.collected, outcome.trained)

    def _collect_early(
        self, run: Run, collected: Sequence[Collected], trained: Trained | None = None
    ) -> None:
        """Have the collectors begin on the next batch, as soon as its weights are known.

        Nothing is recorded. The next collect stage makes the same call, and finds it under way.
        """
        following = collected[-1].iteration + 1
        # Collecting again would write over the files of a stage that is recorded.
        if following <= self._config.iterations and not run.store.has_recorded(following):
            checkpoint = run.next_checkpoint(collected, trained).for_collectors()
            run.workers.collectors.send_early(Collection(checkpoint, 0, run.training_problems))
