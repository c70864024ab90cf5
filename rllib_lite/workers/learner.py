"""A learner process: makes the first weights, filters, and trains."""

import time
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import torch
from torch import nn

from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.base.seeds import derive_seed
from rllib_lite.storage.checkpoints import (
    State,
    read_state,
    read_weights,
    weights_digest,
    write_state,
)
from rllib_lite.storage.layout import state_names
from rllib_lite.storage.records import Checkpoint, File, Metrics, RunInputs, Selection, Trained
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.assignment import Assignment
from rllib_lite.workers.feeds import feed_for
from rllib_lite.workers.filtering import select
from rllib_lite.workers.hardware import (
    device_notices,
    device_of,
    learner_hardware,
    taking_turns,
    thread_notices,
    threads_of,
)
from rllib_lite.workers.meeting import meet_peers

T = TypeVar("T")


class LearnerRole:
    """Keeps its state warm, tagged with the checkpoint that it equals.

    On a mismatch it reloads, so a retry never applies an update twice.
    """

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self.config, self.storage = assignment.config, assignment.storage
        self.agent = agent_for(self.config)
        self.agent.policies.warm_up(learns=True)
        self.threads = threads_of(assignment, "learner", world_size)
        self._factory, self._device = assignment.factory, torch.device(device_of(assignment))
        self._peers = meet_peers(
            assignment.key,
            self._device.type,
            rank,
            world_size,
            self.config.faults.train_seconds + 60,
        )
        self._hardware = learner_hardware(self.config, self._device, world_size)
        self._trainer: Trainer | None = None
        self._state: tuple[File, ...] = ()
        self._helpers: dict[object, object] = {}

    def initialize(self, inputs: RunInputs) -> Trained:
        seed = derive_seed(self.config.seed, "weights")
        weights = read_weights(self.storage, inputs.start) if inputs.start else None
        policy = self.agent.policies.new_policy(
            self._factory, seed, weights, inputs, self._device.type
        )
        self._trainer = self._trainer_of(policy)
        notices = device_notices(self.config, self._device, policy)
        return self.save(state_names(0), 0, {}).model_copy(update={"notices": notices})

    def select(self, iteration: int, batches: Sequence[File]) -> Selection:
        assert self.config.filter is not None
        return select(self.storage, self.config.filter, iteration, batches)

    def train(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> Trained | None:
        """Rank 0 writes the new state and returns it; `adopt` then tells the others of it."""
        iteration, trainer = checkpoint.next_iteration, self.change(checkpoint.state)
        if trainer.backend.threads:
            torch.set_num_threads(trainer.backend.threads)
        batch, stored, metrics = self._feed.read(checkpoint, batches, selection)
        started = time.perf_counter()
        # A small network's CUDA graphs and cached blocks are in nobody's way.
        with taking_turns(self._device.type if self.agent.is_large else "cpu"):
            metrics |= (
                trainer.update(batch, iteration, stored) if batch or stored else {"updates": 0}
            )
        if self._peers.rank:
            return None
        work = {
            "work_seconds": time.perf_counter() - started,
            "notices": thread_notices(self.config, torch.get_num_threads())
            | device_notices(self.config, self._device, trainer.learner.policy),
        }
        return self.save(state_names(iteration), iteration, metrics).model_copy(update=work)

    def adopt(self, state: tuple[File, ...]) -> None:
        self._state = state

    def change(self, state: tuple[File, ...]) -> Trainer:
        """The trainer in `state`. It counts as equal to no file until it is saved."""
        trainer = self._trainer
        warm = self._state
        self._state = ()
        if trainer is None or state != warm:
            stored = read_state(self.storage, state)
            # A new algorithm, since a failed update may have left attributes that no file has.
            policy = (
                trainer.learner.policy
                if trainer
                else self.agent.policies.stored_policy(stored, self._device.type)
            )
            self._trainer = trainer = self._trainer_of(policy)
            trainer.load(stored.tensors)
        return trainer

    def save(self, names: tuple[str, str], iteration: int, metrics: Metrics) -> Trained:
        assert self._trainer is not None
        state = State(self._trainer.state(), self.agent.policies.spec(self._trainer.learner.policy))
        self._state = write_state(self.storage, names, state, iteration)
        digest = weights_digest(state.weights)
        resolved = self._hardware | {
            "learner threads": self.threads,
            "update path": self._trainer.backend.method,
        }
        return Trained(
            weights=self._state[0],
            learner=self._state[1:],
            weights_digest=digest,
            metrics=metrics,
            resolved=resolved,
        )

    def close(self) -> None:
        """It holds nothing open."""

    def helper(self, kind: Callable[[Self], T]) -> T:
        """This process's one instance of `kind`, in which a source keeps what it has read warm."""
        if kind not in self._helpers:
            self._helpers[kind] = kind(self)
        return cast(T, self._helpers[kind])

    def _trainer_of(self, policy: nn.Module) -> Trainer:
        """It gets a new feed, since what the last one holds goes with that trainer's state."""
        backend = self.agent.policies.backend(policy.to(self._device), self._device)
        trainer = Trainer(self.config, policy, backend, self._device, self._peers)
        self._feed = feed_for(self.config, self.storage, trainer.learner)
        return trainer
