"""The learner role: it makes a run's first weights, filters groups, and updates the policy.

A run has one learner, unless `learner.workers` asks for more. The stages in `pipeline/` call it
with references to files. Several learners average their gradients, and only rank 0 writes the
result.
"""

import time
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import torch
from torch import nn

from rllib_lite.algorithms.trainer import Trainer
from rllib_lite.base.seeds import derive_seed
from rllib_lite.fast_paths import UPDATE_PATH
from rllib_lite.storage.checkpoints import (
    State,
    read_state,
    read_weights,
    weights_digest,
    write_state,
)
from rllib_lite.storage.layout import state_names
from rllib_lite.storage.records import (
    Checkpoint,
    File,
    Metrics,
    Notices,
    RunInputs,
    Selection,
    Trained,
)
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

_PEER_GRACE_SECONDS = 60
"""Learners wait this much longer for each other than the flow waits for them."""


class LearnerRole:
    """One learner. It keeps its trainer between calls, tagged with the state files that it equals.

    If a call names other files it loads those, so a retry never applies an update twice.
    """

    def __init__(self, assignment: Assignment, rank: int, world_size: int) -> None:
        self.config = assignment.config
        self.storage = assignment.storage
        self.agent = agent_for(self.config)
        self.agent.policies.warm_up(learns=True)
        self.threads = threads_of(assignment, "learner", world_size)
        self._factory = assignment.factory
        self._device = torch.device(device_of(assignment))
        peer_timeout = self.config.faults.train_seconds + _PEER_GRACE_SECONDS
        self._peers = meet_peers(assignment.key, self._device.type, rank, world_size, peer_timeout)
        self._hardware = learner_hardware(self.config, self._device, world_size)
        self._trainer: Trainer | None = None
        self._state: tuple[File, ...] = ()
        """The files that `_trainer` equals, the weights first. Empty if it has changed since."""
        self._notices: Notices | None = None
        """The warnings about the hardware, which are the same in every iteration."""
        self._helpers: dict[object, object] = {}

    def initialize(self, inputs: RunInputs) -> Trained:
        """Make the run's first policy, from `inputs.start` if given, and store it."""
        seed = derive_seed(self.config.seed, "weights")
        weights = read_weights(self.storage, inputs.start) if inputs.start else None
        policy = self.agent.policies.new_policy(
            self._factory, seed, weights, inputs, self._device.type
        )
        self._trainer = self._new_trainer(policy)
        notices = device_notices(self.config, self._device, policy)
        trained = self.save(state_names(0), 0, {})
        return trained.model_copy(update={"notices": notices})

    def select(self, iteration: int, batches: Sequence[File]) -> Selection:
        """Decide which groups of `batches` to train on, by the config's filter."""
        assert self.config.filter is not None
        return select(self.storage, self.config.filter, iteration, batches)

    def train(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> Trained | None:
        """Make the update after `checkpoint`, on the groups of `batches` that `selection` kept.

        Rank 0 stores the new state and returns it. The other ranks return None, and learn its
        files through `adopt`.
        """
        iteration = checkpoint.next_iteration
        trainer = self.change(checkpoint.state)
        if trainer.backend.threads:
            torch.set_num_threads(trainer.backend.threads)
        batch, stored, metrics = self._feed.read(checkpoint, batches, selection)

        started = time.perf_counter()
        # A small network's CUDA graphs and cached blocks are in nobody's way, so they stay.
        with taking_turns(self._device.type if self.agent.is_large else "cpu"):
            if batch or stored:
                metrics |= trainer.update(batch, iteration, stored)
            else:
                metrics |= {"updates": 0}
        if self._peers.rank != 0:
            return None
        seconds = time.perf_counter() - started

        if self._notices is None:
            self._notices = thread_notices(self.config, torch.get_num_threads())
            self._notices |= device_notices(self.config, self._device, trainer.learner.policy)
        trained = self.save(state_names(iteration), iteration, metrics)
        return trained.model_copy(update={"work_seconds": seconds, "notices": self._notices})

    def adopt(self, state: tuple[File, ...]) -> None:
        """Note that this learner equals the files `state`, which rank 0 has written."""
        self._state = state

    def change(self, state: tuple[File, ...]) -> Trainer:
        """The trainer as the files `state` have it, for the caller to change and then `save`.

        Until then it counts as equal to no file, so a failure in between causes a reload.
        """
        trainer = self._trainer
        is_loaded = state == self._state
        self._state = ()
        if trainer is not None and is_loaded:
            return trainer

        stored = read_state(self.storage, state)
        if trainer:
            policy = trainer.learner.policy
        else:
            policy = self.agent.policies.stored_policy(stored, self._device.type)
        # A new algorithm, since a failed update may have left attributes that no file has.
        trainer = self._new_trainer(policy)
        self._trainer = trainer
        trainer.load(stored.tensors)
        return trainer

    def save(self, names: tuple[str, str], iteration: int, metrics: Metrics) -> Trained:
        """Store the trainer's state. `names` are the files for the weights and for the rest."""
        assert self._trainer is not None
        state = State(self._trainer.state(), self.agent.policies.spec(self._trainer.learner.policy))
        self._state = write_state(self.storage, names, state, iteration)
        digest = weights_digest(state.weights)
        resolved = self._hardware | {
            "learner threads": self.threads,
            UPDATE_PATH: self._trainer.backend.method,
        }
        return Trained(
            weights=self._state[0],
            learner=self._state[1:],
            weights_digest=digest,
            metrics=metrics,
            resolved=resolved,
        )

    def close(self) -> None:
        """Do nothing: a learner holds nothing open."""

    def helper(self, kind: Callable[[Self], T]) -> T:
        """This learner's one instance of `kind`, in which DYNA, say, keeps data between calls."""
        if kind not in self._helpers:
            self._helpers[kind] = kind(self)
        return cast(T, self._helpers[kind])

    def _new_trainer(self, policy: nn.Module) -> Trainer:
        """Build a trainer, and a feed with it: the old feed's data belongs to the old state."""
        backend = self.agent.policies.backend(policy.to(self._device), self._device)
        trainer = Trainer(self.config, policy, backend, self._device, self._peers)
        self._feed = feed_for(self.config, self.storage, trainer.learner)
        return trainer
