"""Refusing sizes that cannot fit. Estimates err low, so that nothing which fits is refused."""

import contextlib
import os
from pathlib import Path

from rllib_lite.agents.base import Sizes
from rllib_lite.cluster.connecting import is_connected
from rllib_lite.cluster.embedded import EMBEDDED
from rllib_lite.config import Config
from rllib_lite.errors import InputError

_GIB = 2**30
_ON_A_CLUSTER = 1024 * _GIB
"""The limit where the machines are not known yet."""
_EPISODE_BYTES, RESULT_BYTES, WORKER_BYTES = 512, 100, 150 * 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_sizes(config: Config, sizes: Sizes) -> None:
    """`sizes` are those of the run's agent and source."""
    rollout, evaluation = config.rollout, config.evaluation
    sizes = sizes | {
        f"{key} is {count:,}": count * WORKER_BYTES
        for key, count in (
            ("rollout.workers", rollout.workers),
            ("learner.workers", config.learner.workers),
        )
    }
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
    is_elsewhere = (
        config.cluster.address
        or config.cluster.kuberay
        or (is_connected() and not EMBEDDED.running)
    )
    limit = max(_ON_A_CLUSTER, machine_memory()) if is_elsewhere else machine_memory()
    if (total := sum(sizes.values())) > limit:
        whose = "the limit on a cluster is" if is_elsewhere else "this machine has"
        raise InputError(
            f"{max(sizes, key=sizes.__getitem__)}, with which the run needs at least "
            f"{-(-total // _GIB):,} GiB of memory, and {whose} {limit / _GIB:,.1f} GiB; give less"
        )


def machine_memory() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
