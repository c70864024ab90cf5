"""The tasks from which a user builds an iteration of their own."""

from collections.abc import Sequence

from rllib_lite.config.sections.operation import FaultsConfig
from rllib_lite.pipeline import stages
from rllib_lite.pipeline.run import Run
from rllib_lite.storage.records import Checkpoint, Collected, File, Persisted, Selection, Trained
from rllib_lite.tasks.retries import reported, retried
from rllib_lite.tasks.stoppable import stoppable_task

_RETRIED = retried(FaultsConfig())


@stoppable_task(task_run_name="collect {checkpoint.next_iteration}", **_RETRIED)
def collect(run: Run, checkpoint: Checkpoint, round: int = 0) -> Collected:
    given = run.cache, run.workers.collectors, run.agent, checkpoint, round, run.training_problems
    return reported(stages.collect(checkpoint.next_iteration, *given))


@stoppable_task(task_run_name="persist {collected.iteration}", **_RETRIED)
def persist(run: Run, collected: Collected) -> Persisted:
    return reported(
        stages.persist(collected.iteration, run.cache, run.workers.collectors, collected)
    )


@stoppable_task(task_run_name="filter {iteration}", **_RETRIED)
def filter(run: Run, iteration: int, batches: Sequence[File]) -> Selection:
    keeps_all = run.config.filter is None
    return reported(stages.filter(iteration, run.cache, run.workers.learners, batches, keeps_all))


@stoppable_task(task_run_name="train {checkpoint.next_iteration}", **_RETRIED)
def train(
    run: Run, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
) -> Trained:
    given = run.cache, run.workers.learners, checkpoint, batches, selection, run.config.iterations
    return reported(stages.train(checkpoint.next_iteration, *given))
