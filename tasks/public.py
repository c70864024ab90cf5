"""The tasks from which a user builds an iteration of their own. docs/testing.md has an example.

Each runs the stage of the same name in `pipeline/stages.py`, with the default retries, and takes
the cache and the workers from the `Run`.
"""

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
    """Play the policy of `checkpoint`. Each collector leaves its rows in a scratch file.

    `round` counts the collections of one iteration, if the filter asks for more than one.
    """
    collected = stages.collect(
        checkpoint.next_iteration,
        run.cache,
        run.workers.collectors,
        run.agent,
        checkpoint,
        round,
        run.training_problems,
    )
    return reported(collected)


@stoppable_task(task_run_name="persist {collected.iteration}", **_RETRIED)
def persist(run: Run, collected: Collected) -> Persisted:
    """Join the collectors' files into one batch in the run directory."""
    persisted = stages.persist(collected.iteration, run.cache, run.workers.collectors, collected)
    return reported(persisted)


@stoppable_task(task_run_name="filter {iteration}", **_RETRIED)
def filter(run: Run, iteration: int, batches: Sequence[File]) -> Selection:
    """Decide which groups of `batches` to train on. Without a filter in the config, all."""
    keeps_all = run.config.filter is None
    return reported(stages.filter(iteration, run.cache, run.workers.learners, batches, keeps_all))


@stoppable_task(task_run_name="train {checkpoint.next_iteration}", **_RETRIED)
def train(
    run: Run, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
) -> Trained:
    """Update the policy of `checkpoint` on the groups of `batches` that `selection` kept."""
    trained = stages.train(
        checkpoint.next_iteration,
        run.cache,
        run.workers.learners,
        checkpoint,
        batches,
        selection,
        run.config.iterations,
    )
    return reported(trained)
