"""The device and the threads that a worker computes with."""

import torch

from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.errors import InputError
from rllib_lite.workers.roles import Assignment

_MOST_THREADS = 8


def device_of(assignment: Assignment) -> str:
    if assignment.config.learner.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"learner.device is cuda, but torch {torch.__version__} sees no GPU; install a CUDA "
            "build of torch, or set learner.device=cpu"
        )
    return "cuda" if assignment.may_use_gpu and torch.cuda.is_available() else "cpu"


def threads_of(assignment: Assignment, world_size: int) -> int:
    # Learners and collectors take turns with the cores, unless they work at the same time.
    sharers = world_size * (2 if assignment.config.rollout.overlap else 1)
    share = min(max(usable_cores() // sharers, 1), _MOST_THREADS)
    return assignment.config.learner.threads or share
