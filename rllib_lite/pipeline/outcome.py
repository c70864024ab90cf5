"""What an iteration came to: the run's new progress, and its line of metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rllib_lite.config import Config
from rllib_lite.errors import InputError
from rllib_lite.pipeline.stopping import with_evaluation
from rllib_lite.storage.records import (
    Checkpoint,
    Collected,
    Evaluation,
    Imagined,
    Measured,
    Metrics,
    Persisted,
    Progress,
    RolloutStatistics,
    Selection,
    Trained,
)


@dataclass(frozen=True)
class Outcome:
    """What the stages of one iteration returned."""

    collected: Sequence[Collected]
    persisted: Sequence[Persisted]
    selection: Selection
    trained: Trained
    fitted: Trained | None = None
    imagined: Imagined | None = None
    others: Mapping[str, Measured] = field(default_factory=dict, kw_only=True)
    """The results of a source's own stages, by stage. The two fields above are short for two."""
    drawn: int = field(default=0, kw_only=True)
    """Logged steps that count in place of collected ones."""

    @property
    def measured(self) -> dict[str, Measured]:
        """The results that have metrics, by the name of their stage in the metrics."""
        named = {"fit": self.fitted, "imagine": self.imagined}
        own = {stage: result for stage, result in named.items() if result}
        return {"filter": self.selection, **own, **self.others, "update": self.trained}

    @property
    def seconds(self) -> dict[str, float]:
        """The time that each stage took."""
        return {
            "collect": sum(result.seconds for result in self.collected),
            "persist": sum(result.seconds for result in self.persisted),
        } | {stage: result.seconds for stage, result in self.measured.items()}

    @property
    def statistics(self) -> RolloutStatistics:
        parts = [collected.statistics for collected in self.collected]
        return RolloutStatistics.total(parts) if parts else RolloutStatistics(steps=self.drawn)


def progress_after(
    before: Progress,
    checkpoint: Checkpoint,
    outcome: Outcome,
    evaluation: Evaluation | None,
    statistics: RolloutStatistics,
    seconds: float,
    config: Config,
) -> Progress:
    why_empty = outcome.selection.why_empty
    skips = before.skips + 1 if why_empty else 0
    changes = {
        "checkpoint": checkpoint,
        "batches": tuple(persisted.batch for persisted in outcome.persisted),
        "env_steps": before.env_steps + statistics.steps,
        "train_seconds": before.train_seconds + seconds,
        "skips": skips,
        "start": {},
    }
    if config.filter and skips >= config.filter.max_skips:
        changes["stop_reason"] = f"no group passed the filter {skips} times in a row: {why_empty}"
    after = before.model_copy(update=changes)
    return with_evaluation(after, evaluation, config) if evaluation else after


def evaluation_metrics(evaluation: Evaluation | None) -> Metrics:
    return {
        "eval_return": evaluation.mean_return if evaluation else None,
        "eval_success": evaluation.success_rate if evaluation else None,
        **{f"eval_{name}": mean for name, mean in (evaluation.info if evaluation else {}).items()},
    }


def metrics_of(
    progress: Progress,
    outcome: Outcome,
    evaluation: Evaluation | None,
    statistics: RolloutStatistics,
    seconds: float,
    of_agent: Metrics,
) -> Metrics:
    """The iteration's line of metrics.jsonl."""
    episodes = statistics.episodes
    has_played = bool(outcome.collected and statistics.steps)
    line: Metrics = {
        "iteration": progress.iteration,
        "env_steps": progress.env_steps,
        "steps": statistics.steps,
        "episodes": episodes,
        "episode_return": statistics.return_sum / episodes if episodes else None,
        "episode_return_std": _return_std(statistics),
        "rewarded_share": statistics.rewarded_steps / statistics.steps if has_played else None,
        "episode_length": statistics.length_sum / episodes if episodes else None,
        "success_rate": statistics.successes / episodes if statistics.judged else None,
        **evaluation_metrics(evaluation),
        **{name: total / count for name, (total, count) in sorted(statistics.info.items())},
        "restarted_episodes": statistics.restarted,
        "rounds": len(outcome.collected),
        "skipped": outcome.selection.why_empty is not None,
        **of_agent,
        "seconds": round(seconds, 5),
        "work_seconds": round(
            sum(r.work_seconds for r in (*outcome.collected, outcome.trained)), 5
        ),
        **{f"{stage}_seconds": round(own, 5) for stage, own in outcome.seconds.items()},
    }
    for name in outcome.trained.metrics.keys() & line.keys():
        raise InputError(f"the algorithm gives a metric {name}, as the run itself does; rename it")
    for result in outcome.measured.values():
        line |= result.metrics
    return line


def _return_std(statistics: RolloutStatistics) -> float | None:
    if not statistics.episodes:
        return None
    mean = statistics.return_sum / statistics.episodes
    return math.sqrt(max(statistics.return_squares / statistics.episodes - mean**2, 0))
