"""What `--dry-run` checks and says."""

from pathlib import Path
from typing import TypedDict

from rllib_lite.config import Config
from rllib_lite.pipeline.datasets import count_problems
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.trial import try_episode, try_out


class DryRun(TypedDict):
    """A count is None where it depends on how long the episodes turn out, or on the user's code."""

    config: dict[str, object]
    run_dir: str
    problems: dict[str, int]
    steps_per_iteration: int | None
    episodes_per_iteration: int | None
    updates_per_iteration: int | None


def dry_run(config: Config, run_dir: Path) -> DryRun:
    factory, rollout, planned = try_out(config), config.rollout, source_for(config).planned_steps
    if not config.env.problems:
        try_episode(config, factory, None)
    steps = rollout.envs * rollout.steps if rollout.mode == "steps" else None
    return DryRun(
        config=config.model_dump(mode="json"),
        run_dir=str(run_dir.absolute()),
        problems=count_problems(config),
        steps_per_iteration=steps,
        episodes_per_iteration=None if steps else rollout.groups * rollout.group_size,
        updates_per_iteration=planned and config.algorithm.count_updates(planned),
    )
