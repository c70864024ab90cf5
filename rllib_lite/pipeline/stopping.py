"""Which evaluation is the best, and whether a run has more to do.

Both follow from the progress and the present config, so a run goes on if its rule is lifted.
"""

from typing import Protocol

from rllib_lite.config import Config
from rllib_lite.config.sections.evaluation import EvaluationConfig
from rllib_lite.errors import InputError, counted, did_you_mean
from rllib_lite.storage.records import Best, Ending, Evaluation, Progress


class EarlyStopping(Protocol):
    """What lets the owner of a run, such as a search, cut it short. `train` can continue it."""

    def needs_evaluation(self, iteration: int) -> bool:
        """Whether `iteration` is to be evaluated and reported, even if no evaluation is due."""

    def report(self, iteration: int, evaluation: Evaluation) -> None:
        """Take note of that evaluation. The iteration is committed only afterwards."""

    def why_stop(self, iteration: int) -> str | None:
        """The reason not to go on after `iteration`, if there is one. It may take its time."""


def _metrics_of(evaluation: Evaluation) -> dict[str, float]:
    """The metrics of an evaluation that `evaluation.best_by` can name."""
    metrics = {"return": evaluation.mean_return}
    if evaluation.success_rate is not None:
        metrics["success"] = evaluation.success_rate
    return metrics | evaluation.info


def why_unscored(evaluation: Evaluation, settings: EvaluationConfig) -> str | None:
    """Return a message if `evaluation` lacks the metric that `evaluation.best_by` names.

    That need not be an error. An environment may report a metric only on success, and an
    evaluation without it is then just not the best.
    """
    name = settings.best_by
    metrics = _metrics_of(evaluation)
    if name in metrics:
        return None
    return (
        f"evaluation.best_by needs {name}, which no episode of this evaluation has. They have "
        f"{', '.join(list(metrics)[:30])}.{did_you_mean(name, metrics)}"
    )


def with_evaluation(progress: Progress, evaluation: Evaluation, config: Config) -> Progress:
    """Return `progress` with a periodic evaluation's scores, and with its best one updated.

    Each yardstick (way of evaluating) has its own best, since only its scores are comparable.
    """
    settings = config.evaluation
    if config.stop.eval_success and evaluation.success_rate is None:
        raise InputError(
            "stop.eval_success needs success, which no evaluation episode has; put success in the "
            "last info, or set env.success_return"
        )
    score = _metrics_of(evaluation).get(settings.best_by)
    best = _best_after(progress.best_under(config.yardstick), score, progress.iteration, config)
    bests = [other for other in progress.bests if other.yardstick != config.yardstick]
    if best:
        bests.append(best)
    changes = {
        "eval_return": evaluation.mean_return,
        "eval_success": evaluation.success_rate,
        "eval_seconds": progress.eval_seconds + evaluation.seconds,
        "yardstick": config.yardstick,
        "bests": tuple(bests),
    }
    return progress.model_copy(update=changes)


def _best_after(
    best: Best | None, score: float | None, iteration: int, config: Config
) -> Best | None:
    """The best so far, once `iteration` has scored `score`. Of two equal ones, the later wins."""
    if best is None:
        if score is None:
            return None
        return Best(yardstick=config.yardstick, iteration=iteration, score=score)
    changes: dict[str, float] = {"stale_evaluations": best.stale_evaluations + 1}
    if score is not None:
        gain = best.score - score if config.evaluation.lower_is_better else score - best.score
        if gain >= 0:
            changes |= {"iteration": iteration, "score": score}
        if gain > 0:
            changes["stale_evaluations"] = 0
    return best.model_copy(update=changes)


def why_finished(progress: Progress, config: Config, ending: Ending | None) -> str | None:
    """Return a message that names the rule of `stop` that is met, if one is.

    `ending` is how the run ended earlier at this iteration, if it did. A rule that was met then
    stays met until `stop` changes, whatever else does.
    """
    stop = config.stop
    if ending and ending.met_stop_rules == stop.model_dump() and not progress.stop_reason:
        return ending.reason
    spent = progress.train_seconds + progress.eval_seconds
    if stop.seconds and spent >= stop.seconds:
        return f"it has taken {spent:.1f} s, and stop.seconds is {stop.seconds:g}"
    if progress.yardstick != config.yardstick:
        return None  # The last evaluation was scored in another way.
    for name in ("eval_return", "eval_success"):
        target = getattr(stop, name)
        value = getattr(progress, name)
        if target is not None and value is not None and value >= target:
            return f"an evaluation gave {value:.5g}, and stop.{name} is {target:g}"
    best = progress.best_under(config.yardstick)
    if stop.patience and best and best.stale_evaluations >= stop.patience:
        return (
            f"{counted(best.stale_evaluations, 'evaluation')} in a row did not beat that of "
            f"iteration {best.iteration}, and stop.patience is {stop.patience}"
        )
    return None


def has_iterations_left(progress: Progress | None, config: Config, ending: Ending | None) -> bool:
    """Whether the run is short of `iterations`, is not stuck, and meets no rule of `stop`.

    `progress` is None before the first weights exist. See `why_finished` for `ending`.
    """
    if progress is None:
        return True
    if progress.iteration >= config.iterations or progress.stop_reason:
        return False
    return not why_finished(progress, config, ending)
