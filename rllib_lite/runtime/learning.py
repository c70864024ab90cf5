"""A learner process: makes the first weights, filters, fits and imagines, and trains."""

import os
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rllib_lite.data.arrow  # noqa: F401 - slow, so while the other processes start
from rllib_lite.algorithms.dynamics import Transitions, fit
from rllib_lite.algorithms.learner import Learner, Peers
from rllib_lite.data.batch import Batch
from rllib_lite.policies.building import language_policy, policy_from
from rllib_lite.policies.policy import Policy, seeded
from rllib_lite.rollout.imagination import imagine
from rllib_lite.runtime.checkpoints import read_policy, read_state, take_weights, write_state
from rllib_lite.runtime.files import SCRATCH, fitted_name, imagined_name
from rllib_lite.runtime.hardware import device_of, threads_of
from rllib_lite.runtime.records import Checkpoint, File, Imagined, Metrics, Selection, Trained
from rllib_lite.runtime.roles import Assignment
from rllib_lite.runtime.selecting import select, selected_rows
from rllib_lite.seeds import derive_seed


class LearnerRole:
    """Keeps its state warm, tagged with the checkpoint that it equals.

    On a mismatch it reloads, so a retry never applies an update twice.
    """

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self._config, self._files = config, _ = assignment.config, assignment.files
        self._factory, self._rank = assignment.factory, rank
        self._device = device_of(assignment)
        self._peers = meet_peers(
            self._files.root / SCRATCH / f"learners-{assignment.nonce}",
            self._device,
            rank,
            world_size,
            config.faults.train_seconds + 60,
        )
        self._learner: Learner | None = None
        self._state: File | None = None
        self._transitions: dict[File, Transitions] = {}
        self.threads = threads_of(assignment, world_size)

    def initialize(self, start: File | None) -> Trained:
        config = self._config
        seed = derive_seed(config.seed, "weights")
        if config.language:
            policy = language_policy()(config.language, config.algorithm.has_critic, seed)
        else:
            policy = Policy.for_run(config, self._factory.spaces(), seed)
        if start:
            take_weights(policy, self._files, start)
        self._learner, self._state = self._learner_of(policy), None
        return write_state(self._files, self._learner, 0, {})

    def select(self, iteration: int, batches: Sequence[File]) -> Selection:
        assert self._config.filter is not None
        return select(self._files, self._config.filter, iteration, batches)

    def fit(self, checkpoint: Checkpoint, batches: Sequence[File]) -> Trained:
        """The state of `checkpoint`, with its dynamics fitted to `batches`."""
        config, iteration = self._config, checkpoint.next_iteration
        learner = self._load(checkpoint.state)
        assert config.dynamics and learner.policy.dynamics_model
        data, seed = self._real(batches, learner.policy), derive_seed(config.seed, "fit", iteration)
        self._state = None
        metrics: Metrics = {**fit(learner.policy.dynamics_model, data, config.dynamics, seed)}
        fitted = write_state(self._files, learner, iteration, metrics, fitted_name(iteration))
        self._state = fitted.state
        return fitted

    def imagine(self, checkpoint: Checkpoint, batches: Sequence[File]) -> Imagined:
        policy, iteration = read_policy(self._files, checkpoint.state), checkpoint.next_iteration
        with seeded(derive_seed(self._config.seed, "model in imagination", iteration)):
            batch = imagine(
                self._config, policy, self._real(batches, policy).obs.numpy(), iteration
            )
        reward = float(batch.steps["reward"].mean())
        return Imagined(
            batch=self._files.write(imagined_name(iteration), batch.write),
            metrics={"imagined_steps": batch.num_steps, "imagined_reward": reward},
        )

    def train(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> Trained | None:
        """Rank 0 writes the new state and returns it; `adopt` then tells the others of it."""
        iteration, learner = checkpoint.next_iteration, self._load(checkpoint.state)
        batch = selected_rows(self._files, batches, selection) if batches else None
        if learner.is_small and not self._config.learner.threads:
            torch.set_num_threads(1)
        self._state, started = None, time.perf_counter()
        with seeded(derive_seed(self._config.seed, "model in training", iteration, self._rank)):
            metrics: Metrics = {**learner.update(batch, iteration)} if batch else {"updates": 0}
        if self._rank:
            return None
        work = {"work_seconds": time.perf_counter() - started}
        trained = write_state(self._files, learner, iteration, metrics).model_copy(update=work)
        self._state = trained.state
        return trained

    def adopt(self, state: File) -> None:
        self._state = state

    def close(self) -> None:
        pass

    def _real(self, batches: Sequence[File], policy: Policy) -> Transitions:
        """Reads only the batches that the last call did not have."""
        self._transitions = {
            file: self._transitions.get(file)
            or Transitions.of(Batch.read(self._files.verified(file)), policy)
            for file in batches
        }
        return Transitions.join([self._transitions[file] for file in batches])

    def _load(self, file: File) -> Learner:
        if self._learner is None or file != self._state:
            state, blueprint = read_state(self._files, file)
            self._learner = self._learner or self._learner_of(policy_from(blueprint))
            self._learner.load(state)
            self._state = file
        return self._learner

    def _learner_of(self, policy: Any) -> Learner:
        if not self._config.language:
            return Learner(self._config, policy, self._device, self._peers)
        from rllib_lite.algorithms.tokens import TokenLearner  # Imports transformers.

        return TokenLearner(self._config, policy, self._device, self._peers)


def meet_peers(path: Path, device: str, rank: int, size: int, timeout: float) -> Peers:
    """Learners find each other through a file, since torch's TCP store listens everywhere."""
    if size == 1:
        return Peers()
    if os.environ["MASTER_ADDR"] in ("127.0.0.1", "::1"):
        # Both would otherwise listen on the address of the machine's name.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if os.uname().sysname == "Darwin" else "lo")
    path.parent.mkdir(exist_ok=True)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(str(path), size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    return Peers(rank, size, dist.all_reduce)
