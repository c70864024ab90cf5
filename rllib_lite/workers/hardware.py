"""The device and the threads that a worker computes with."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from rllib_lite.base.cpu import is_intel
from rllib_lite.cluster.embedded import usable_cores
from rllib_lite.config import Config
from rllib_lite.errors import InputError
from rllib_lite.storage.records import Notices, Resolved
from rllib_lite.workers.assignment import Assignment

_MOST_THREADS = 8
_LARGE_MODEL = 400_000_000


def device_of(assignment: Assignment) -> str:
    if assignment.config.learner.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"learner.device is cuda, but torch {torch.__version__} sees no GPU; install a CUDA "
            "build of torch, or set learner.device=cpu"
        )
    return "cuda" if assignment.may_use_gpu and torch.cuda.is_available() else "cpu"


def threads_of(assignment: Assignment, role: str, world_size: int) -> int:
    """The number that the run began with, since another would round differently."""
    # Learners and collectors take turns with the cores, unless they work at the same time.
    sharers = world_size * (2 if assignment.config.rollout.overlap else 1)
    share = min(max(usable_cores() // sharers, 1), _MOST_THREADS)
    return assignment.config.learner.threads or int(
        assignment.resolved.get(f"{role} threads", share)
    )


def learner_hardware(config: Config, device: torch.device, learners: int) -> Resolved:
    """What decides how an update rounds, but for its threads and its back end."""
    cpu = ("Intel " if is_intel() else "") + torch.backends.cpu.get_cpu_capability()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({cpu})",
        "torch": torch.__version__.partition("+")[0],
        "learners": learners,
        "precision": "bfloat16" if config.learner.bf16 else "float32",
        "micro-batch": config.learner.micro_batch_size or "whole",
    }


def thread_notices(config: Config, threads: int) -> Notices:
    if config.learner.threads or threads <= (cores := usable_cores()):
        return {}
    return {
        "threads": f"The run keeps the {threads} threads that it began with, so as to end on the "
        f"same weights. With {cores} core{'s' * (cores > 1)} here, learner.threads={cores} would "
        "be faster, and would round differently."
    }


def device_notices(config: Config, device: torch.device, policy: nn.Module) -> Notices:
    if config.learner.device != "auto" or device.type != "cpu":
        return {}
    if (size := sum(own.numel() for own in policy.parameters())) < _LARGE_MODEL:
        return {}
    return {
        "device": f"A model of {size / 1e9:.1f} billion weights is trained on the CPU, which is "
        f"slow: torch {torch.__version__} or Ray found no GPU for each worker. learner.device=cuda "
        "says what is lacking, and learner.device=cpu accepts this."
    }


@contextlib.contextmanager
def taking_turns(device: str, borrowed: nn.Module | None = None) -> Iterator[None]:
    """Leave the GPU's memory to the other role afterwards. `borrowed` is on it only meanwhile."""
    try:
        if borrowed is not None and device != "cpu":
            borrowed.to(device)
        yield
    finally:
        if borrowed is not None and device != "cpu":
            borrowed.to("cpu")
        if device == "cuda":
            torch.cuda.empty_cache()
