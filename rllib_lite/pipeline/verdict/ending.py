"""The stage that ends a run: its verdict and, if it did not learn, the likely cause.

loop.py calls `judge` after the final evaluation. judge.py compares the policy with the references,
and diagnosis.py reads the metrics.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rllib_lite.agents.stand_ins import Reference
from rllib_lite.pipeline.evaluation import Plan, references_for
from rllib_lite.pipeline.verdict import diagnosis
from rllib_lite.pipeline.verdict.judge import Judge
from rllib_lite.pipeline.verdict.pool import tournament
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Cause, Evaluation, File, Verdict
from rllib_lite.storage.state_files import first_damage

if TYPE_CHECKING:
    from rllib_lite.pipeline.run import Run

_CLEAR_FALL = 0.2
"""The last checkpoint is clearly below the best if it has lost more than this share of the best's
gain over the untrained policy."""


def judge(iteration: int, run: Run, plan: Plan, final: Evaluation) -> Verdict:
    """Compare `final`, the evaluation that played `plan`, with the run's references."""
    history = History(run.storage)
    referee = _judge_of(run)
    first_weights = sound_weights(history, 0) if iteration else None
    references = references_for(run.config, first_weights, run.inputs.baseline)
    verdict = referee.verdict(plan, final, references)
    if not iteration:  # A run of 0 iterations is only scored, so there is nothing to diagnose.
        return verdict
    fall = _fall_from_best(run, history, referee, plan, final, verdict)
    has_time_limit = run.workers.factory.has_time_limit
    causes = diagnosis.diagnose(run.config, history.metrics(), verdict, fall, has_time_limit)
    return verdict.model_copy(update={"diagnosis": causes, "tournament": tournament(run, referee)})


def keep_as_start(run: Run, plan: Plan, evaluation: Evaluation) -> None:
    """Keep the first weights' `evaluation` as the results of the reference "start".

    That saves playing them again at the end, and applies only if `plan` has the episodes of the
    final evaluation.
    """
    if len(plan.numbers) == run.scorer.final_count and not plan.opponents:
        start = Reference(plan.weights.digest, plan.weights)
        _judge_of(run).keep("start", start, plan, evaluation.results)


def sound_weights(history: History, iteration: int) -> File | None:
    """The weights after `iteration`, unless they have been deleted or damaged."""
    progress = history.progress(iteration)
    if not progress or first_damage(history.storage, progress.checkpoint.weights):
        return None
    return progress.checkpoint.weights


def _judge_of(run: Run) -> Judge:
    return Judge(run.config, run.storage, run.scorer, run.user_files, run.shared_results)


def _fall_from_best(
    run: Run, history: History, referee: Judge, plan: Plan, final: Evaluation, verdict: Verdict
) -> Cause | None:
    """The cause "fell_from_best", if the last checkpoint is clearly below the best.

    The best was chosen on a few episodes, and partly for its luck in them. So where it seems far
    ahead, it plays all episodes of the final evaluation before that is believed.
    """
    settings = run.config.evaluation
    best = run.progress.best_under(run.config.yardstick)
    untrained = verdict.against_untrained
    if not best or not untrained or best.iteration == run.iteration:
        return None
    weights = sound_weights(history, best.iteration)
    if not weights or verdict.figure != settings.best_by:
        return None
    sign = -1 if settings.lower_is_better else 1

    def is_far_below(last: float, earlier: float) -> bool:
        return sign * (earlier - last) > _CLEAR_FALL * abs(earlier - untrained["score"])

    # First the cheap test, on the episodes that the best checkpoint has played already.
    scores = referee.scores(final.results, verdict.figure)
    periodic = run.scorer.plan(best.iteration, weights, settings.episodes or len(plan.numbers))
    shared_scores = scores[np.isin(plan.numbers, periodic.numbers) & ~np.isnan(scores)]
    if not len(shared_scores) or not is_far_below(float(shared_scores.mean()), best.score):
        return None

    results = referee.results_of("best", Reference(weights.digest, weights), plan)
    compared = referee.compare(final, results)
    last = float(np.nanmean(scores))
    if compared["result"] != "worse" or not is_far_below(last, compared["score"]):
        return None
    return diagnosis.fell_from_best(last, compared["score"], best.iteration)
