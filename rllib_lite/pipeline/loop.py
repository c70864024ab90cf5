"""The training loop, with any way of calling its stages.

initialize -> evaluate -> [ produce -> train -> evaluate now and then -> commit ] -> evaluate
-> judge
"""

import logging
from collections.abc import Callable

from rllib_lite.pipeline import stages
from rllib_lite.pipeline.outcome import Outcome
from rllib_lite.pipeline.run import Run
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.stages import Collection, StageCaller
from rllib_lite.pipeline.verdict.ending import judge, keep_as_start
from rllib_lite.storage.records import Evaluation, File

_log = logging.getLogger(__name__)

Iteration = Callable[[Run], Outcome]
"""A user's own stages, in place of the source's and of train."""


def advance(run: Run, call: StageCaller, own: Iteration | None = None) -> None:
    """Do what comes next: the first weights, one iteration, or the last evaluation."""
    with run.recovering():
        run.follow_steering()
        if run.store.progress is None:
            first = call(stages.initialize, 0, run.cache, run.workers.learners, run.inputs)
            run.say(first.notices)
            run.begin(first, _evaluate_if_due(run, call, 0, first.weights))
        elif run.store.damaged_batches:
            _remake_batches(run, call)
        elif run.has_iterations_left:
            _iterate(run, call, own)
        elif not run.config.can_evaluate:
            run.finish(None)
        else:
            _finish_with_a_verdict(run, call)


def _finish_with_a_verdict(run: Run, call: StageCaller) -> None:
    count = run.scorer.final_count
    weights = run.checkpoint.weights
    final = call(stages.evaluate, run.iteration, run.cache, run.scorer, weights, count)
    plan = run.scorer.plan(run.iteration, weights, count)
    run.finish(final, call(judge, run.iteration, run, plan, final))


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


def _iterate(run: Run, call: StageCaller, own: Iteration | None) -> None:
    run.clock.start()
    source, iteration = source_for(run.config), run.checkpoint.next_iteration
    if own:
        outcome = own(run)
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
    if not own:
        source.look_ahead(run, outcome)
    run.commit(outcome, evaluation)


def _evaluate_if_due(
    run: Run, call: StageCaller, iteration: int, weights: File
) -> Evaluation | None:
    settings = run.config.evaluation
    if not settings.every or iteration % settings.every or not run.config.can_evaluate:
        return None
    run.workers.collectors.wait_for_early()  # That is training's time.
    count = settings.episodes or run.scorer.final_count
    with run.clock.paused():
        evaluation = call(stages.evaluate, iteration, run.cache, run.scorer, weights, count)
        if iteration == 0:
            keep_as_start(run, run.scorer.plan(iteration, weights, count), evaluation)
    return evaluation
