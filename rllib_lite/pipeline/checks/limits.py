"""Refuses a run that cannot fit in memory, before anything is allocated.

`Sizes` maps a description of some settings to the bytes that they need. Estimates err low, so that
nothing which fits is refused.
"""

from rllib_lite.agents.base import Sizes
from rllib_lite.cluster.embedded import machine_memory
from rllib_lite.cluster.providers import is_on_a_cluster
from rllib_lite.config import Config
from rllib_lite.errors import InputError

_GIB = 2**30
_ON_A_CLUSTER = 1024 * _GIB
"""The limit where the machines are not known yet."""
_EPISODE_BYTES = 512
"""The least memory that a collected episode takes."""
RESULT_BYTES = 100
"""The least memory that the result of an evaluation episode takes."""
WORKER_BYTES = 150 * 2**20
"""The least memory that a worker process takes."""


def check_sizes(config: Config, sizes: Sizes) -> None:
    """Refuse a run that needs too much memory.

    `sizes` are the needs of its agent and its source. This adds its workers, groups and
    evaluations.
    """
    rollout = config.rollout
    evaluation = config.evaluation
    sizes = dict(sizes)
    for name, workers in (("rollout", rollout.workers), ("learner", config.learner.workers)):
        if workers != "auto":
            sizes[f"{name}.workers is {workers:,}"] = workers * WORKER_BYTES
    if rollout.mode == "groups":
        names = (
            f"rollout.groups is {rollout.groups:,} and rollout.group_size is {rollout.group_size:,}"
        )
        sizes[names] = rollout.groups * rollout.group_size * _EPISODE_BYTES
    if not (config.env.problems or evaluation.problems):
        for key in ("episodes", "final_episodes"):
            count = getattr(evaluation, key) or 0
            names = f"evaluation.{key} is {count:,}"
            if evaluation.samples > 1:
                names += f" and evaluation.samples is {evaluation.samples:,}"
            sizes[names] = count * evaluation.samples * RESULT_BYTES
    check_total(config, sizes)


def check_total(config: Config, sizes: Sizes) -> None:
    """Raise an `InputError` that names the largest of `sizes`, if their sum does not fit."""
    is_elsewhere = is_on_a_cluster(config)
    limit = max(_ON_A_CLUSTER, machine_memory()) if is_elsewhere else machine_memory()
    total = sum(sizes.values())
    if total <= limit:
        return
    largest = max(sizes, key=lambda description: sizes[description])
    total_gib = (total + _GIB - 1) // _GIB  # Rounds up in integers, since a float may overflow.
    limit_phrase = "the limit on a cluster is" if is_elsewhere else "this machine has"
    raise InputError(
        f"{largest}, with which the run needs at least {total_gib:,} GiB of memory, and "
        f"{limit_phrase} {limit / _GIB:,.1f} GiB; give less"
    )
