"""Choosing the device and the number of threads that a collector or a learner computes with.

Both affect rounding, so a run records them, and keeps its thread counts when it is resumed.
"""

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
"""From this many parameters on, the user is warned that training on the CPU is slow."""


def device_of(assignment: Assignment) -> str:
    """Choose "cuda" or "cpu". Raises if the config demands a GPU and torch sees none."""
    if assignment.config.learner.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"learner.device is cuda, but torch {torch.__version__} sees no GPU; install a CUDA "
            "build of torch, or set learner.device=cpu"
        )
    return "cuda" if assignment.may_use_gpu and torch.cuda.is_available() else "cpu"


def threads_of(assignment: Assignment, role: str, world_size: int) -> int:
    """The number of torch threads for each of the `world_size` workers of `role`.

    Unless `learner.threads` is set, it is the number that the run began with, since another would
    round differently. A new run shares out the cores.
    """
    if assignment.config.learner.threads:
        return assignment.config.learner.threads
    # Learners and collectors take turns with the cores, unless they work at the same time.
    sharers = world_size * (2 if assignment.config.rollout.overlap else 1)
    share = min(max(usable_cores() // sharers, 1), _MOST_THREADS)
    return int(assignment.resolved.get(f"{role} threads", share))


def learner_hardware(config: Config, device: torch.device, learners: int) -> Resolved:
    """The facts that decide how an update rounds, apart from its threads and its back end."""
    cpu = ("Intel " if is_intel() else "") + torch.backends.cpu.get_cpu_capability()
    is_half = config.computes_in_bfloat16(device.type)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({cpu})",
        "torch": torch.__version__.partition("+")[0],
        "learners": learners,
        "sharding": "fsdp" if config.learner.is_sharded else "none",
        "precision": "bfloat16" if is_half else "float32",
        "micro-batch": config.learner.micro_batch_size or "whole",
    }


def thread_notices(config: Config, threads: int) -> Notices:
    """A warning if the run has resumed on a machine with fewer cores than it has `threads`."""
    if config.learner.threads:
        return {}
    cores = usable_cores()
    if threads <= cores:
        return {}
    noun = "cores" if cores > 1 else "core"
    return {
        "threads": f"The run keeps the {threads} threads that it began with, so as to end on the "
        f"same weights. With {cores} {noun} here, learner.threads={cores} would "
        "be faster, and would round differently."
    }


def device_notices(config: Config, device: torch.device, policy: nn.Module) -> Notices:
    """A warning if `learner.device=auto` has left a large model on the CPU."""
    if config.learner.device != "auto" or device.type != "cpu":
        return {}
    size = sum(parameter.numel() for parameter in policy.parameters())
    if size < _LARGE_MODEL:
        return {}
    return {
        "device": f"A model of {size / 1e9:.1f} billion weights is trained on the CPU, which is "
        f"slow: torch {torch.__version__} or Ray found no GPU for each worker. learner.device=cuda "
        "says what is lacking, and learner.device=cpu accepts this."
    }


@contextlib.contextmanager
def taking_turns(
    device: str, borrowed: nn.Module | None = None, *, stays: bool = False
) -> Iterator[None]:
    """Free cached GPU memory after the block, since collectors and learners share a GPU.

    Args:
        device: The kind of device that the block computes on.
        borrowed: A model that is on `device` during the block, and otherwise on the CPU.
        stays: Leave the model and the cache there, unless the block fails.
    """
    try:
        if borrowed is not None and device != "cpu":
            borrowed.to(device)
        yield
    except BaseException:
        end_turn(device, borrowed)
        raise
    if not stays:
        end_turn(device, borrowed)


def end_turn(device: str, borrowed: nn.Module | None) -> None:
    """Move the model `borrowed` off `device`, and free the memory that torch has cached there."""
    if borrowed is not None and device != "cpu":
        borrowed.to("cpu")
    if device == "cuda":
        torch.cuda.empty_cache()
