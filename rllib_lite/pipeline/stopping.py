"""Which evaluation is the best, and whether a run has more to do.

Both follow from the progress and the present config, so a run goes on if its rule is lifted.
"""

from rllib_lite.config import Config
from rllib_lite.config.evaluation import EvaluationConfig
from rllib_lite.errors import InputError, counted, did_you_mean
from rllib_lite.storage.records import Evaluation, Progress


def _figures(evaluation: Evaluation) -> dict[str, float]:
    success = {} if evaluation.success_rate is None else {"success": evaluation.success_rate}
    return {"return": evaluation.mean_return, **success, **evaluation.info}


def why_unscored(evaluation: Evaluation, settings: EvaluationConfig) -> str | None:
    """A figure may come only with success, so an evaluation without it is just not the best."""
    if (name := settings.best_by) in (known := _figures(evaluation)):
        return None
    return (
        f"evaluation.best_by needs {name}, which no episode of this evaluation has. They have "
        f"{', '.join(list(known)[:30])}.{did_you_mean(name, known)}"
    )


def with_evaluation(progress: Progress, evaluation: Evaluation, config: Config) -> Progress:
    settings = config.evaluation
    if config.stop.eval_success and evaluation.success_rate is None:
        raise InputError(
            "stop.eval_success needs success, which no evaluation episode has; put success in the "
            "last info, or set env.success_return"
        )
    score = _figures(evaluation).get(settings.best_by)
    best = progress.best_return if progress.yardstick == settings.yardstick else None
    gain = -1.0 if score is None else 1.0 if best is None else (score - best) * _sign(settings)
    changes = {
        "eval_return": evaluation.mean_return,
        "eval_success": evaluation.success_rate,
        "eval_seconds": progress.eval_seconds + evaluation.seconds,
        "yardstick": settings.yardstick,
        "best_return": score if gain >= 0 else best,
        "stale_evaluations": 0 if gain > 0 or best is None else progress.stale_evaluations + 1,
    }
    if gain >= 0:
        changes["best_iteration"] = progress.iteration
    return progress.model_copy(update=changes)


def _sign(settings: EvaluationConfig) -> int:
    return -1 if settings.lower_is_better else 1


def why_finished(progress: Progress, config: Config) -> str | None:
    """The rule of `stop` that is met, if any."""
    stop, spent = config.stop, progress.train_seconds + progress.eval_seconds
    if stop.seconds and spent >= stop.seconds:
        return f"it has taken {spent:.1f} s, and stop.seconds is {stop.seconds:g}"
    if progress.yardstick != config.evaluation.yardstick:
        return None
    for name in ("eval_return", "eval_success"):
        target, value = getattr(stop, name), getattr(progress, name)
        if target is not None and value is not None and value >= target:
            return f"an evaluation gave {value:.5g}, and stop.{name} is {target:g}"
    if stop.patience and progress.stale_evaluations >= stop.patience:
        return (
            f"{counted(progress.stale_evaluations, 'evaluation')} in a row did not beat that of "
            f"iteration {progress.best_iteration}, and stop.patience is {stop.patience}"
        )
    return None


def has_iterations_left(progress: Progress | None, config: Config) -> bool:
    return not progress or not (
        progress.iteration >= config.iterations
        or progress.stop_reason
        or why_finished(progress, config)
    )
