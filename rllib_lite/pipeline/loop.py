"""The training loop. Its caller repeats `advance` until the run is over.

The stages run in this order, as Prefect tasks or as plain calls:

    1. initialize, and evaluate the first weights
    2. in each iteration: produce data, train, evaluate if that is due, and commit
    3. evaluate the last weights, and judge the run; or fit a model to the logs, and estimate them
"""

import logging
from collections.abc import Callable

from rllib_lite.pipeline import stages
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.stages import Collection, StageCaller
from rllib_lite.pipeline.verdict.ending import judge, keep_as_start
from rllib_lite.pipeline.verdict.estimating import estimate, fit_log
from rllib_lite.storage.records import Evaluation, File
from rllib_lite.storage.records.estimates import Estimate

_log = logging.getLogger(__name__)

Iteration = Callable[[Run], Outcome]
"""A user's function that runs one iteration's stages, in place of the source's and `train`."""


def advance(run: Run, call: StageCaller, user_iteration: Iteration | None = None) -> None:
    """Do what comes next: make the first weights, repair batches, iterate once, or finish.

    Args:
        run: The open run.
        call: How to call a stage: `stages.directly`, or as a Prefect task.
        user_iteration: The user's replacement for an iteration's stages, if any.
    """
    with run.recovering():
        run.follow_steering()
        if run.store.progress is None:
            first = call(stages.initialize, 0, run.cache, run.workers.learners, run.inputs)
            run.warn_once(first.notices)
            evaluation = _evaluate_if_due(run, call, 0, first.weights)
            run.begin(first, evaluation)
        elif run.store.damaged_batches:
            _remake_batches(run, call)
        elif run.must_save_learner:
            learners = run.workers.learners
            saved = call(stages.save_learner, run.iteration, run.cache, learners, run.checkpoint)
            run.go_on_with(saved)
        elif run.has_iterations_left:
            if not run.stop_if_told():
                _iterate(run, call, user_iteration)
        elif run.config.can_evaluate:
            _finish_with_a_verdict(run, call)
        else:
            run.finish_unplayed(_estimate_if_possible(run, call))


def _finish_with_a_verdict(run: Run, call: StageCaller) -> None:
    run.slow_down()
    count = run.scorer.final_count
    weights = run.checkpoint.weights
    final = call(stages.evaluate, run.iteration, run.cache, run.scorer, weights, count)
    plan = run.scorer.plan(run.iteration, weights, count)
    verdict = call(judge, run.iteration, run, plan, final)
    run.finish(final, verdict)


def _estimate_if_possible(run: Run, call: StageCaller) -> Estimate | None:
    if not run.config.ends_with_estimate:
        return None
    run.slow_down()
    fitted = call(fit_log, run.iteration, run)
    return call(estimate, run.iteration, run, fitted) if fitted.has_rewards else None


def _remake_batches(run: Run, call: StageCaller) -> None:
    """Collect damaged batches again where their checkpoints are there, and give up the others."""
    lost = []
    for batch in run.store.damaged_batches:
        remade = None
        if batch.collected_from:
            request = Collection(batch.collected_from, batch.round, run.training_problems)
            collectors = run.workers.collectors
            remade = call(
                stages.remake, batch.iteration, run.cache, collectors, request, batch.file
            )
        if remade and remade.batch:
            _log.warning("%s. It has been collected again.", batch.damage)
        else:
            lost.append(batch)
    run.store.go_on_without(lost)


def _iterate(run: Run, call: StageCaller, user_iteration: Iteration | None) -> None:
    """Run one iteration, and commit it."""
    run.clock.start()
    source = source_for(run.config)
    iteration = run.checkpoint.next_iteration
    if user_iteration:
        run.slow_down()  # The user's tasks are retried one by one, and may open any stage's files.
        outcome = user_iteration(run)
    else:
        data = source.produce(run, call)
        trained = call(
            stages.train,
            iteration,
            run.cache,
            run.workers.learners,
            data.checkpoint,
            data.batches,
            data.selection,
            run.config.iterations,
        )
        outcome = Outcome(
            data.collected,
            data.persisted,
            data.selection,
            trained,
            others=data.others,
            drawn=data.drawn,
        )
    evaluation = _evaluate_if_due(run, call, iteration, outcome.trained.weights)
    if not user_iteration:
        source.look_ahead(run, outcome)
    run.commit(outcome, evaluation)


def _evaluate_if_due(
    run: Run, call: StageCaller, iteration: int, weights: File
) -> Evaluation | None:
    settings = run.config.evaluation
    is_due = settings.every is not None and iteration % settings.every == 0
    stopping = run.early_stopping
    is_reported = stopping is not None and stopping.needs_evaluation(iteration)
    if not (is_due or is_reported) or not run.config.can_evaluate:
        return None
    # A collection that was sent early counts as training time, so wait before pausing the clock.
    run.workers.collectors.wait_for_early()
    count = settings.episodes or run.scorer.final_count
    with run.clock.paused():
        evaluation = call(stages.evaluate, iteration, run.cache, run.scorer, weights, count)
        if iteration == 0:
            keep_as_start(run, run.scorer.plan(iteration, weights, count), evaluation)
        if stopping and is_reported:
            stopping.report(iteration, evaluation)
    return evaluation if is_due else None  # One that was only reported must not change the run.
