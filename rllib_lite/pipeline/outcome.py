"""The results of one iteration's stages, and what is derived from them.

`Run.commit` turns an `Outcome` into the run's new `Progress`, and into a line of metrics.jsonl.
"""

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
    """The collect stage's result for each round."""
    persisted: Sequence[Persisted]
    """The persist stage's result for each round."""
    selection: Selection
    trained: Trained
    fitted: Trained | None = None
    imagined: Imagined | None = None
    others: Mapping[str, Measured] = field(default_factory=dict, kw_only=True)
    """The results of a source's additional stages, by stage. `fitted` and `imagined` are short for
    its entries "fit" and "imagine"."""
    drawn: int = field(default=0, kw_only=True)
    """The steps drawn from offline data, which count in place of collected ones."""

    @property
    def measured(self) -> dict[str, Measured]:
        """The results that have metrics, by the name of their stage in the metrics."""
        results: dict[str, Measured] = {"filter": self.selection}
        if self.fitted:
            results["fit"] = self.fitted
        if self.imagined:
            results["imagine"] = self.imagined
        results.update(self.others)
        results["update"] = self.trained
        return results

    @property
    def seconds(self) -> dict[str, float]:
        """The time that each stage took."""
        seconds = {
            "collect": sum(result.seconds for result in self.collected),
            "persist": sum(result.seconds for result in self.persisted),
        }
        for stage, result in self.measured.items():
            seconds[stage] = result.seconds
        return seconds

    @property
    def statistics(self) -> RolloutStatistics:
        """The rollout statistics of all rounds together."""
        if not self.collected:
            return RolloutStatistics(steps=self.drawn)
        return RolloutStatistics.total([collected.statistics for collected in self.collected])


def progress_after(
    before: Progress,
    checkpoint: Checkpoint,
    outcome: Outcome,
    evaluation: Evaluation | None,
    statistics: RolloutStatistics,
    seconds: float,
    config: Config,
) -> Progress:
    """Return the run's progress once an iteration is counted.

    Args:
        before: The progress up to the previous iteration.
        checkpoint: The checkpoint that the iteration made.
        outcome: The results of its stages.
        evaluation: Its periodic evaluation, if one was due.
        statistics: The rollout statistics of `outcome`.
        seconds: The iteration's duration, without the evaluation.
        config: The settings that the iteration ran with.
    """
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
    """Return the `eval_*` metrics. Without an evaluation, the return and success are None."""
    if not evaluation:
        return {"eval_return": None, "eval_success": None}
    metrics: Metrics = {
        "eval_return": evaluation.mean_return,
        "eval_success": evaluation.success_rate,
    }
    for name, mean in evaluation.info.items():
        metrics[f"eval_{name}"] = mean
    return metrics


def metrics_of(
    progress: Progress,
    outcome: Outcome,
    evaluation: Evaluation | None,
    statistics: RolloutStatistics,
    seconds: float,
    agent_metrics: Metrics,
) -> Metrics:
    """Return an iteration's line of metrics.jsonl.

    Args:
        progress: The run's progress, with this iteration counted.
        outcome: The results of the iteration's stages.
        evaluation: Its periodic evaluation, if one was due.
        statistics: The rollout statistics of `outcome`.
        seconds: The iteration's duration, without the evaluation.
        agent_metrics: The metrics that the agent's monitor adds.
    """
    episodes = statistics.episodes
    has_played = bool(outcome.collected and statistics.steps)
    work_seconds = sum(result.work_seconds for result in (*outcome.collected, outcome.trained))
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
        **agent_metrics,
        "seconds": round(seconds, 5),
        "work_seconds": round(work_seconds, 5),
    }
    for stage, stage_seconds in outcome.seconds.items():
        line[f"{stage}_seconds"] = round(stage_seconds, 5)

    clashes = outcome.trained.metrics.keys() & line.keys()
    if clashes:
        name = next(iter(clashes))
        raise InputError(f"the algorithm gives a metric {name}, as the run itself does; rename it")
    for result in outcome.measured.values():
        line |= result.metrics
    return line


def _return_std(statistics: RolloutStatistics) -> float | None:
    if not statistics.episodes:
        return None
    mean = statistics.return_sum / statistics.episodes
    variance = statistics.return_squares / statistics.episodes - mean**2
    return math.sqrt(max(variance, 0))  # Rounding can take the variance below zero.
