"""The stage that ends a run: its verdict and, if it did not learn, the likely cause."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rllib_lite.pipeline.evaluation import Plan
from rllib_lite.pipeline.verdict import diagnosis
from rllib_lite.pipeline.verdict.judge import Judge, Reference, references_for
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Cause, Evaluation, File, Verdict

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run

_CLEAR_FALL = 0.2
"""The share of the best checkpoint's gain over the start that the last must have lost."""


def judge(iteration: int, run: Run, plan: Plan, final: Evaluation) -> Verdict:
    """Compare `final`, the evaluation that played `plan`, with the run's references."""
    history = History(run.storage)
    referee = _judge_of(run)
    first_weights = sound_weights(history, 0) if iteration else None
    references = references_for(run.config, first_weights, run.inputs.baseline)
    verdict = referee.verdict(plan, final, references)
    if not iteration:  # It was only to be scored.
        return verdict
    fall = _fall_from_best(run, history, referee, plan, final, verdict)
    has_time_limit = run.workers.factory.has_time_limit
    causes = diagnosis.diagnose(run.config, history.metrics(), verdict, fall, has_time_limit)
    return verdict.model_copy(update={"diagnosis": causes})


def keep_as_start(run: Run, plan: Plan, evaluation: Evaluation) -> None:
    """If the first weights have played the final evaluation's episodes, do not play them again."""
    if len(plan.numbers) == run.scorer.final_count:
        referee = _judge_of(run)
        referee.keep(
            "start", Reference(plan.weights.digest, plan.weights), plan, evaluation.results
        )


def sound_weights(history: History, iteration: int) -> File | None:
    """The weights after `iteration`, unless they have been deleted or damaged."""
    progress = history.progress(iteration)
    if not progress or history.storage.damage(progress.checkpoint.weights):
        return None
    return progress.checkpoint.weights


def _judge_of(run: Run) -> Judge:
    return Judge(run.config, run.storage, run.scorer, run.user_files)


def _fall_from_best(
    run: Run, history: History, referee: Judge, plan: Plan, final: Evaluation, verdict: Verdict
) -> Cause | None:
    """Whether the last checkpoint is clearly below the best.

    The best was chosen on a few episodes, and partly for its luck in them. So where it seems far
    ahead, it plays all episodes of the final evaluation before that is believed.
    """
    settings = run.config.evaluation
    best = run.progress.best_under(settings.yardstick)
    floor = verdict.against_untrained
    if not best or not floor or best.iteration == run.iteration:
        return None
    weights = sound_weights(history, best.iteration)
    if not weights or verdict.figure != settings.best_by:
        return None
    sign = -1 if settings.lower_is_better else 1

    def is_far_below(last: float, earlier: float) -> bool:
        return sign * (earlier - last) > _CLEAR_FALL * abs(earlier - floor["score"])

    scores = referee.scores(final.results, verdict.figure)
    periodic = run.scorer.plan(best.iteration, weights, settings.episodes or len(plan.numbers))
    shared = scores[np.isin(plan.numbers, periodic.numbers) & ~np.isnan(scores)]
    if not len(shared) or not is_far_below(float(shared.mean()), best.score):
        return None
    results = referee.results_of("best", Reference(weights.digest, weights), plan)
    compared = referee.compare(final, results)
    last = float(np.nanmean(scores))
    if compared["result"] != "worse" or not is_far_below(last, compared["score"]):
        return None
    return diagnosis.fell_from_best(last, compared["score"], best.iteration)
