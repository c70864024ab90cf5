"""What an iteration came to: the run's new progress, and its line of metrics."""

from collections.abc import Sequence
from dataclasses import dataclass

from rllib_lite.config import Config
from rllib_lite.runtime.records import (
    Checkpoint,
    Collected,
    Evaluation,
    Imagined,
    Metrics,
    Persisted,
    Progress,
    Result,
    Selection,
    Tally,
    Trained,
)

RECENT_SPREADS = 3


@dataclass(frozen=True)
class Outcome:
    """What the stages of one iteration returned."""

    collected: Sequence[Collected]
    persisted: Sequence[Persisted]
    selection: Selection
    trained: Trained
    fitted: Trained | None = None
    imagined: Imagined | None = None

    @property
    def seconds(self) -> dict[str, float]:
        """Of each stage that ran."""
        stages: dict[str, Sequence[Result | None]] = {
            "collect": self.collected,
            "persist": self.persisted,
            "filter": [self.selection],
            "fit": [self.fitted],
            "imagine": [self.imagined],
            "update": [self.trained],
        }
        return {
            name: sum(result.seconds for result in results if result)
            for name, results in stages.items()
            if any(results)
        }


def advance(
    before: Progress,
    checkpoint: Checkpoint,
    outcome: Outcome,
    evaluation: Evaluation | None,
    tally: Tally,
    seconds: float,
    config: Config,
) -> Progress:
    why_empty = outcome.selection.why_empty
    skips = before.skips + 1 if why_empty else 0
    changes = {
        "checkpoint": checkpoint,
        "batches": tuple(persisted.batch for persisted in outcome.persisted),
        "env_steps": before.env_steps + tally.steps,
        "train_seconds": before.train_seconds + seconds,
        "skips": skips,
    }
    if config.filter and skips >= config.filter.max_skips:
        changes["stop_reason"] = f"no group passed the filter {skips} times in a row: {why_empty}"
    if tally.groups:
        (highest, *recent), spread = before.spreads or (0.0,), tally.spread_sum / tally.groups
        changes["spreads"] = (max(highest, spread), *[*recent, spread][-RECENT_SPREADS:])
    if evaluation:
        mean = evaluation.mean_return
        changes |= {"eval_return": mean, "eval_success": evaluation.success_rate}
        if before.best_return is None or mean >= before.best_return:
            changes |= {"best_iteration": checkpoint.iteration, "best_return": mean}
    return before.model_copy(update=changes)


def metrics_of(
    progress: Progress,
    outcome: Outcome,
    evaluation: Evaluation | None,
    tally: Tally,
    seconds: float,
) -> Metrics:
    """The iteration's line of metrics.jsonl."""
    episodes = tally.episodes
    return {
        "iteration": progress.iteration,
        "env_steps": progress.env_steps,
        "steps": tally.steps,
        "episodes": episodes,
        "episode_return": tally.return_sum / episodes if episodes else None,
        "episode_length": tally.length_sum / episodes if episodes else None,
        "success_rate": tally.successes / episodes if tally.judged else None,
        "eval_return": evaluation.mean_return if evaluation else None,
        "eval_success": evaluation.success_rate if evaluation else None,
        "restarted_episodes": tally.restarted,
        "rounds": len(outcome.collected),
        "skipped": outcome.selection.why_empty is not None,
        **(_text_metrics(tally) if tally.groups else {}),
        **outcome.selection.metrics,
        **(outcome.fitted.metrics if outcome.fitted else {}),
        **(outcome.imagined.metrics if outcome.imagined else {}),
        **outcome.trained.metrics,
        "seconds": round(seconds, 5),
        "work_seconds": round(
            sum(r.work_seconds for r in (*outcome.collected, outcome.trained)), 5
        ),
        **{f"{stage}_seconds": round(own, 5) for stage, own in outcome.seconds.items()},
    }


def _text_metrics(tally: Tally) -> Metrics:
    return {
        "unreadable_rate": tally.unreadable / max(tally.length_sum, 1),
        "answer_tokens": tally.answer_tokens / tally.episodes,
        "in_group_std": tally.spread_sum / tally.groups,
        "overflowed_episodes": tally.overflows,
        "excluded_episodes": tally.excluded,
    }


def has_collapsed(progress: Progress) -> bool:
    """Whether the in-group spread has stayed at a tenth of its highest, or less."""
    highest, *recent = progress.spreads or (0.0,)
    return len(recent) == RECENT_SPREADS and max(recent) <= highest / 10
