"""Choosing where a run's workers go, by its trial and by what the run has done so far."""

import logging

from rllib_lite.agents.base import StepCost, Traits
from rllib_lite.config import Config
from rllib_lite.errors import counted
from rllib_lite.fast_paths import UPDATE_PATH, Method
from rllib_lite.storage.records import Progress
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.placement import COLLECTORS, Placement, choose_placement

_log = logging.getLogger(__name__)
_CHEAP_STEP_SECONDS = 0.001


def placement_of_run(
    config: Config,
    traits: Traits,
    step_cost: StepCost | None,
    progress: Progress | None,
    *,
    apart: bool = False,
) -> Placement:
    """Where the run's workers go from here on.

    If the number of collectors alters the rounding, auto keeps the number that the run began with.

    Args:
        config: The run's settings.
        traits: What the trial found out about the environment and the model.
        step_cost: What a step took in the trial.
        progress: Where the run stands, if it has its first weights.
        apart: Whether the run goes on beside others.
    """
    _warn_of_idle_collectors(config)
    done = progress.iteration if progress else 0
    count_alters_rounding = not agent_for(config).checks.plays_alike_on_any_collectors(traits)
    has_cheap_steps = step_cost is not None and step_cost.seconds < _CHEAP_STEP_SECONDS
    kept = None
    # Only the workers find out if Numba fails. They then act in plain torch too.
    has_run_plain = progress is not None and progress.resolved.get(UPDATE_PATH) == Method.PLAIN
    if progress and (count_alters_rounding or has_run_plain):
        kept = int(progress.resolved.get(COLLECTORS, 0))
    if config.algorithm.reads == "offline data":  # Its environment serves only to evaluate.
        step_cost = None
    placement = choose_placement(config, step_cost, done=done, kept_collectors=kept, apart=apart)
    return placement._replace(
        count_alters_rounding=count_alters_rounding, has_cheap_steps=has_cheap_steps
    )


def _warn_of_idle_collectors(config: Config) -> None:
    rollout = config.rollout
    if rollout.workers != "auto" and rollout.workers > rollout.most_collectors:
        key = "envs" if rollout.most_collectors == rollout.envs else "groups"
        _log.warning(
            "rollout.workers is %d but rollout.%s is %d, so the run has only %s. For more, raise "
            "rollout.%s.",
            rollout.workers,
            key,
            rollout.most_collectors,
            counted(rollout.most_collectors, "collector"),
            key,
        )
