"""`--dry-run`: makes the checks that opening a run makes, and reports what the run would do.

It starts no cluster, and writes nothing to the run directory.
"""

import tempfile
from typing import TypedDict

from rllib_lite.agents.memory_plan import MemoryPlan, fullest
from rllib_lite.config import Config
from rllib_lite.errors import BusyError, redacting_errors
from rllib_lite.loggers import Loggers
from rllib_lite.pipeline.checks.admission import admit, checked_history
from rllib_lite.pipeline.checks.defaults import settle_and_try_out
from rllib_lite.pipeline.checks.placing import placement_of_run
from rllib_lite.pipeline.checks.trial import try_baseline_rule, try_episode
from rllib_lite.pipeline.datasets import (
    prepare_data,
    problem_counts,
    stored_data_is_usable,
    training_table,
)
from rllib_lite.pipeline.dependencies import Dependencies
from rllib_lite.pipeline.sources import source_for
from rllib_lite.pipeline.verdict.baseline import baseline_code, check_baseline
from rllib_lite.storage import storage_at
from rllib_lite.storage.places import Place
from rllib_lite.workers.agents import agent_for


class DryRun(TypedDict):
    """What a dry run reports.

    A count is None where it depends on how long the episodes turn out, or on the user's code.
    """

    config: dict[str, object]
    run_dir: str
    problems: dict[str, int]
    steps_per_iteration: int | None
    episodes_per_iteration: int | None
    updates_per_iteration: int | None
    workers: dict[str, object]
    """The counts `collectors` and `learners`, `uses_ray`, and the texts `where` and `reason`."""
    memory: dict[str, int]
    """Estimated bytes on a language model's fullest device, by what takes them."""
    memory_plan: MemoryPlan | None
    """For a language model, the estimated bytes on each device, and whether they fit there."""
    paths: dict[str, dict[str, str]]
    """For acting and for updates, the `method` that computes them, and the `reason` for it."""


@redacting_errors()
def dry_run(config: Config, run_dir: Place, origin: Place | None, is_named: bool = True) -> DryRun:
    """Make the checks of `open_run`, and return the plan of the run.

    Unlike `open_run`, this raises any exception from the environment. Data that the run has no copy
    of is read into a temporary folder.

    Args:
        config: The requested settings.
        run_dir: The directory that the run would use.
        origin: What `--from` names.
        is_named: Whether the user chose the directory, and so may change steering settings.
    """
    storage = storage_at(run_dir)
    dependencies = Dependencies.of(config)
    history = checked_history(storage)
    config, trial = settle_and_try_out(config, history, origin, strict=True)
    check_baseline(config, trial.traits, history.inputs.baseline)
    baseline_code(config)  # Refuses a baseline model whose code is not there.
    Loggers(config.loggers)  # Refuses a logger that cannot be used.
    if storage.is_held():
        raise BusyError(
            f"{storage.root} is in use by another process. Wait for it, or use another folder"
        )
    admit(history, config, trial, dependencies, origin, is_named=is_named)
    with tempfile.TemporaryDirectory() as folder:
        if history.has_begun and stored_data_is_usable(storage, config, history.data):
            data_storage = storage
            data = history.data
        else:
            data_storage = storage_at(folder)
            data = prepare_data(data_storage, config, trial.env_spaces, None, trial.columns)
        problems = training_table(data_storage, data)
        step_cost = try_episode(config, trial.factory, problems, strict=True)
        try_baseline_rule(config, trial.factory, data_storage, data)
    source = source_for(config)
    plan = source.plan()
    if source.planned_steps:
        updates = config.algorithm.count_updates(source.planned_steps)
    else:
        updates = source.planned_steps  # None if the steps are unknown, and 0 if there are none.
    agent = agent_for(config)
    progress = history.progress() if history.has_begun else None
    placement = placement_of_run(config, trial.traits, step_cost, progress)
    memory_plan = agent.checks.memory()
    return DryRun(
        config=config.model_dump(mode="json"),
        run_dir=str(run_dir.absolute()),
        problems=problem_counts(config, data),
        steps_per_iteration=plan.steps,
        episodes_per_iteration=plan.episodes,
        updates_per_iteration=updates,
        workers={
            "collectors": max(placement.collectors, 1),
            "learners": max(placement.learners, 1),
            "uses_ray": placement.uses_ray,
            "where": str(placement),
            "reason": placement.reason,
        },
        memory=fullest(memory_plan) if memory_plan else {},
        memory_plan=memory_plan,
        paths={
            work: {"method": path.method.value, "reason": path.reason}
            for work, path in agent.checks.compute_paths(trial.traits).items()
        },
    )
