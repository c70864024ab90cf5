"""The work of the `export` command: writing a run's policy, or its rollouts, for use elsewhere."""

import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from rllib_lite.agents.base import ADAPTER
from rllib_lite.config.sections.environment import EnvConfig
from rllib_lite.errors import InputError
from rllib_lite.jobs.outputs import check_replaceable, replacing
from rllib_lite.offline.base import LogRequirements
from rllib_lite.offline.minari_sets import write_minari
from rllib_lite.offline.runs import RunLogs
from rllib_lite.storage.history import History
from rllib_lite.storage.places import Location, is_in_bucket, place
from rllib_lite.storage.retention.pins import Choice
from rllib_lite.workers.agents import agent_for


def export_run(
    run_dir: Location,
    out: Path,
    choice: Choice = "last",
    *,
    policy: str | None = None,
    adapter: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Write the policy of one checkpoint, and return a description of the export.

    Args:
        run_dir: The run to export from.
        out: A local .onnx or .pt2 file, or a folder for a language model.
        choice: The checkpoint: "first", "best", "last" or an iteration.
        policy: The name of the policy, if the run has trained several.
        adapter: Write only a language model's LoRA adapter.
        force: Replace `out` even if rllib-lite did not write it.
    """
    if is_in_bucket(out):
        raise InputError(f"{place(out)} is in a bucket; export to a local path")
    history = History.of(run_dir)
    checkpoint = history.checkpoint(choice)
    agent = agent_for(history.config)
    agent.checks.check_export(out, adapter)
    check_replaceable(out, force)
    if not out.parent.is_dir():
        raise InputError(f"the folder {out.parent} does not exist; create it first")
    # Imported here, so that the errors above need not wait for torch.
    from rllib_lite.storage.checkpoints import read_weights

    state = read_weights(history.storage, checkpoint.weights)
    export_format = ADAPTER if adapter else out.suffix.lower()
    with replacing(out.absolute(), force) as draft:
        description = agent.policies.export(state, export_format, draft, policy)
    return {"iteration": checkpoint.iteration, "path": str(out.absolute()), **description}


def export_rollouts(run_dir: Location, name: str) -> dict[str, Any]:
    """Write a run's stored rollouts as the Minari data set with the id `name`."""
    if not re.fullmatch(r"([-\w]{2,}/)*[-\w]+-v\d+", name):
        raise InputError(f"{name} is no id of a Minari data set; give one like pendulum/mine-v0")
    logs = RunLogs(place(run_dir))
    config = logs.history.config
    spaces = logs.spaces()
    # Minari can recreate the environment only if its Gymnasium id alone describes it.
    plain = EnvConfig(id=config.env.id, inner_action_bounds=config.env.inner_action_bounds)
    is_plain = config.env == plain and config.env.id in gym.registry
    return write_minari(
        name,
        logs.pieces(LogRequirements(spaces, masks=False, rewards=True), Path()),
        spaces,
        env=config.env.id if is_plain else None,
        algorithm_name=config.algorithm.type,
        description=f"The rollouts of {config.name} on {config.env.id}, with seed {config.seed}.",
    )
