"""Choosing where a run's collectors and learners run, and how many there are.

With `rollout.workers` and `learner.workers` at auto, a cheap environment is played and learned from
in one worker process, and Ray is not started. A slow one gets as many collectors on Ray as shorten
the whole run, going by the time that its steps took in the trial.
"""

import math
import os
from pathlib import Path
from typing import NamedTuple

from rllib_lite.agents.base import StepCost
from rllib_lite.cluster.embedded import machine_memory, usable_cores
from rllib_lite.cluster.providers import is_on_a_cluster
from rllib_lite.config import Config
from rllib_lite.config.sections.evaluation import EPISODES_PER_CHUNK
from rllib_lite.errors import counted

COLLECTORS = "collectors"
"""The key under which a run's `Progress.resolved` has its number of collectors."""

# Rough costs of Ray beyond the worker process. `make bench-overheads` checks what they choose.
_RAY_START_SECONDS = 1.0
"""Starting and stopping Ray takes this much longer than starting the worker process does."""
_ACTOR_START_SECONDS = 7.0
"""The CPU time that one more worker needs to load Ray, torch and the kernels."""
_RAY_ITERATION_SECONDS = 0.008
_MERGE_SECONDS = 0.005
"""Joining the parts of several collectors, in each iteration."""
_COLLECTOR_ITERATION_SECONDS = 0.002
"""The CPU time that one more collector adds to each iteration."""

_FINAL_PLAYERS = 3
"""The policy, its first weights and random actions each play the final evaluation's episodes."""

_COLLECTOR_BYTES = 400 * 2**20
"""About the memory of a collector. Together they get at most half of the machine's."""
_NEGLIGIBLE_GAIN = 0.05
"""More collectors are not taken for a smaller share of the time than this."""


class Placement(NamedTuple):
    """Where the two roles run. One with no Ray actors runs in the worker or the flow's process."""

    collectors: int
    """The number of Ray actors that collect."""
    learners: int
    """The number of Ray actors that learn."""
    reason: str
    in_worker_process: bool = False
    """Whether both roles share one child of the flow's process."""
    learner_joins_collector: bool = False
    """Whether the one learner runs in the first collector's Ray actor, since they take turns."""
    is_estimate: bool = False
    """Whether the number of collectors is only our estimate, and may yield to a small cluster."""
    count_alters_rounding: bool = False
    """Whether another number of collectors would give other weights."""
    has_cheap_steps: bool = False
    """Whether the trial has shown steps so quick that no stage is likely to take long."""

    @property
    def uses_ray(self) -> bool:
        """Whether any role runs on Ray."""
        return bool(self.collectors or self.learners)

    @property
    def suits_head_start(self) -> bool:
        """Whether the run may train before Prefect's server is up.

        A stage is not interrupted, so a long one would keep the run off Prefect's pages.
        """
        return self.in_worker_process and self.has_cheap_steps

    def __str__(self) -> str:
        if self.in_worker_process:
            return "one worker process, without Ray"
        if not self.uses_ray:
            return "the flow's own process, without Ray"
        roles = ((self.collectors, "collector"), (self.learners, "learner"))
        on_ray = " and ".join(counted(count, role) for count, role in roles if count)
        others = "".join(f", and the {role} in the flow's process" for n, role in roles if not n)
        return f"{on_ray} on Ray{others}"


def choose_placement(
    config: Config,
    step_cost: StepCost | None = None,
    *,
    done: int = 0,
    kept_collectors: int | None = None,
    apart: bool = False,
) -> Placement:
    """Where the roles of a run are to run, and why.

    Args:
        config: The run's settings.
        step_cost: What a step of the environment took in the trial, if it could be timed.
        done: The iterations that the run has finished already.
        kept_collectors: The number of collectors that auto stands for, if it has been chosen.
        apart: Keep the roles out of the flow's process, and take one collector for auto.
    """
    collectors = config.rollout.workers
    learners = config.learner.workers
    if apart:
        count = (kept_collectors or 1) if collectors == "auto" else config.rollout.collectors
        reason = "it is one of many runs, which share the cores"
        if collectors == "auto" and count == 1 and not _why_ray(config):
            return Placement(0, 0, reason, in_worker_process=True)
        return Placement(count, config.learner.learners, reason)

    if collectors != "auto":
        if learners == "auto":
            learners = 1 if collectors or is_on_a_cluster(config) else 0
        count = config.rollout.collectors if collectors else 0
        return Placement(count, learners, f"rollout.workers is {collectors}")

    why_ray = _why_ray(config)
    if kept_collectors:
        count = kept_collectors
        reason = "the run began so"
    elif step_cost:
        count = _best_count(config, step_cost, config.iterations - done, bool(why_ray))
        reason = _describe_cost(step_cost, count)
    else:
        count = 1
        reason = "a collector and a learner only take turns"
    if count == 1 and not why_ray:
        return Placement(0, 0, reason, in_worker_process=True)
    if why_ray:
        reason = f"{why_ray}, and {reason}" if step_cost or kept_collectors else why_ray
    learners = 1 if learners == "auto" else learners
    return Placement(
        count,
        learners,
        reason,
        learner_joins_collector=not why_ray,
        is_estimate=not kept_collectors,
    )


def _why_ray(config: Config) -> str | None:
    """What calls for Ray, even with a single collector."""
    if config.learner.workers != "auto":
        return f"learner.workers is {config.learner.workers}"
    if is_on_a_cluster(config):
        return "the run is on a cluster"
    if config.rollout.overlap:
        return "rollout.overlap is set"
    if config.learner.device == "cuda":
        return "learner.device is cuda"
    if config.learner.device == "auto" and _has_gpu(config):
        return "this machine has a GPU"
    return None


def _has_gpu(config: Config) -> bool:
    """Whether the embedded Ray would offer a GPU. Asking torch would take seconds."""
    if config.cluster.gpus is not None:
        return config.cluster.gpus > 0
    return Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _best_count(config: Config, cost: StepCost, iterations: int, has_ray: bool) -> int:
    """The fewest collectors with which the remaining `iterations` take about the least time."""
    most = min(
        config.rollout.most_collectors,
        config.cluster.cpus or math.inf,
        max(machine_memory() // 2 // _COLLECTOR_BYTES, 1),
    )
    counts = range(1, int(most) + 1)
    seconds = {count: _run_seconds(config, cost, iterations, count, has_ray) for count in counts}
    good_enough = min(seconds.values()) * (1 + _NEGLIGIBLE_GAIN)
    return next(count for count in counts if seconds[count] <= good_enough)


def _run_seconds(
    config: Config, cost: StepCost, iterations: int, collectors: int, has_ray: bool
) -> float:
    """An estimate of the time for starting `collectors`, and for all that they play."""
    rollout = config.rollout
    cores = usable_cores()
    # What is shared out among the collectors is environments, or else whole groups.
    if rollout.mode == "steps":
        iteration_seconds = _playing_seconds(cost, rollout.envs, rollout.steps, collectors)
    else:
        group_steps = rollout.group_size * cost.episode_steps
        iteration_seconds = _playing_seconds(cost, rollout.groups, group_steps, collectors)
    episodes = config.evaluation.final_episodes
    chunks = math.ceil(episodes / EPISODES_PER_CHUNK)
    chunk_steps = episodes / chunks * cost.episode_steps
    ending_seconds = _FINAL_PLAYERS * _playing_seconds(cost, chunks, chunk_steps, collectors)
    if collectors == 1 and not has_ray:
        return iterations * iteration_seconds + ending_seconds

    iteration_seconds += _RAY_ITERATION_SECONDS + collectors * _COLLECTOR_ITERATION_SECONDS / cores
    if collectors > 1:
        iteration_seconds += _MERGE_SECONDS
    actors = collectors + 1 if has_ray else collectors  # Or else the learner joins a collector.
    start_seconds = _RAY_START_SECONDS + actors * _ACTOR_START_SECONDS / min(cores, actors)
    return start_seconds + iterations * iteration_seconds + ending_seconds


def _playing_seconds(cost: StepCost, shares: int, steps_per_share: float, collectors: int) -> float:
    """The time that `collectors` take for `shares` pieces of work, none of which can be divided."""
    slowest_collector = math.ceil(shares / collectors) * steps_per_share * cost.seconds
    all_cores_busy = shares * steps_per_share * cost.cpu_seconds / usable_cores()
    return max(slowest_collector, all_cores_busy)


def _describe_cost(cost: StepCost, count: int) -> str:
    text = f"a step of the environment takes {cost.seconds * 1000:.2g} ms"
    if cost.seconds >= 0.01:
        text = f"a step of the environment takes {cost.seconds * 1000:,.0f} ms"
    if cost.cpu_seconds < cost.seconds / 2:
        text += ", mostly waiting"
    return text if count > 1 else f"{text}, so more collectors would not shorten this run"
