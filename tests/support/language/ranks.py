"""Several real learners without Ray, which are forks of one process that has loaded torch."""

import contextlib
import multiprocessing
import os
import signal
from pathlib import Path

from ray_nodes import free_port

from rllib_lite.algorithms.ppo import PPO
from rllib_lite.envs.factory import EnvFactory
from rllib_lite.language.model.sharding import blocks_of
from rllib_lite.storage.history import History
from rllib_lite.storage.records import Checkpoint, Selection
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.learner import LearnerRole

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["ranks", "rllib_lite.language.policy", "torch.distributed.fsdp"])


def on_learners(config, storage, work, *arguments):
    """What `work(learner, *arguments)` returns on each of the config's learners."""
    size = config.learner.learners
    port = free_port()
    with FORKS.Pool(size) as pool:
        calls = [(config, storage, port, rank, work, arguments) for rank in range(size)]
        pending = [pool.apply_async(_as_learner, call) for call in calls]
        return [result.get(timeout=120) for result in pending]


def _as_learner(config, storage, port, rank, work, arguments):
    import torch

    torch.set_num_threads(1)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # NCCL lets two learners share a GPU only if it takes them to be on different machines.
    os.environ["NCCL_HOSTID"] = f"learner-{rank}"
    uses_gpu = config.learner.device == "cuda"
    assignment = Assignment(config, storage, EnvFactory.of_run(config), uses_gpu, "key", {})
    return work(LearnerRole(assignment, rank, config.learner.learners), *arguments)


def repeat_updates(learner, source, checkpoint, until):
    """Train on the batches of the run in `source`, from `checkpoint` or anew, up to `until`.

    Returns the last checkpoint, and each iteration's metrics.
    """
    history = History.of(source)
    if checkpoint is None:
        first = learner.initialize(history.inputs)
        checkpoint = Checkpoint(iteration=0, weights=first.weights, weights_digest="")
    lines = []
    while checkpoint.iteration < until:
        batches = history.data.logs or history.progress(checkpoint.next_iteration).batches
        trained = learner.train(checkpoint, batches, Selection())
        checkpoint = checkpoint.after([]).with_state(trained)
        lines.append(trained.metrics)
    return checkpoint, lines


def repeat_update(learner, source, checkpoint):
    """Make the update after `checkpoint`, on the batches of the run in `source`."""
    batches = History.of(source).progress(checkpoint.next_iteration).batches
    return learner.train(checkpoint, batches, Selection())


class Trapped(PPO):
    """PPO whose rank 1 gets the signal that the file $TRAP names, in the middle of a pass."""

    def update(self, experience, iteration):
        block = blocks_of(self.learner.policy.model)[-1]
        with block.register_forward_hook(_spring):
            return super().update(experience, iteration)


def _spring(*_):
    if os.environ.get("RANK") == "1":
        with contextlib.suppress(FileNotFoundError, KeyError):
            trap = Path(os.environ["TRAP"])
            name = trap.read_text()
            trap.unlink()
            os.kill(os.getpid(), signal.Signals[name])
