"""The learner role: it makes a run's first weights, filters groups, and updates the policy.

A run has one learner, unless `learner.workers` asks for more. The stages in `pipeline/` call it
with references to files. Several learners add up their gradients. If each has the whole model, only
rank 0 writes the result, and if they shard it, each writes its own part.
"""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, cast

import torch
from torch import nn

from rllib_lite.algorithms.trainer import Training
from rllib_lite.base.seeds import derive_seed
from rllib_lite.fast_paths import UPDATE_PATH
from rllib_lite.storage.checkpoints import (
    State,
    StateWriter,
    read_state,
    read_weights,
    weights_digest,
)
from rllib_lite.storage.checkpoints.pacing import Pacing
from rllib_lite.storage.layout import state_names, weights_name
from rllib_lite.storage.records import (
    Checkpoint,
    File,
    Metrics,
    Notices,
    Rebuild,
    RunInputs,
    Selection,
    Trained,
    Update,
)
from rllib_lite.storage.state_files import LARGE_BYTES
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
from rllib_lite.workers.memory import return_large_blocks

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
        shards = self.config.learner.is_sharded
        self._peers = meet_peers(
            assignment.key, self._device.type, rank, world_size, peer_timeout, shards=shards
        )
        if shards:
            return_large_blocks()
        self._writes = shards or rank == 0
        self._pacing = Pacing(self.config.storage.checkpoint_share)
        self._hardware = learner_hardware(self.config, self._device, world_size)
        self._trainer: Training | None = None
        self._state: tuple[File, ...] = ()
        """The files that `_trainer` equals, the weights first. Empty if it has changed since."""
        self._repeated: tuple[Rebuild, int] | None = None
        """While `catch_up` is under way, what it follows and how many updates it has repeated."""
        self._notices: Notices | None = None
        """The warnings about the hardware, which are the same in every iteration."""
        self._helpers: dict[object, object] = {}

    def initialize(self, inputs: RunInputs) -> Trained | None:
        """Make the run's first policy, from `inputs.start` if given, and store it.

        Like `train`, this returns None on a learner that writes nothing.
        """
        self._trainer = None
        if not self._writes:  # It is going to load what rank 0 makes.
            return None
        seed = derive_seed(self.config.seed, "weights")
        start = read_weights(self.storage, inputs.start, self._peers) if inputs.start else None
        policy = self.agent.policies.new_policy(
            self._factory, seed, start, inputs, self._device.type, self._peers
        )
        self._trainer = self._new_trainer(policy)
        # A new algorithm makes its first state again, which is quicker than reading a large one.
        trained = self.save(state_names(0), 0, {}, omits_learner=self._has_large_state())
        notices = device_notices(self.config, self._device, policy)
        return trained.model_copy(update={"notices": notices})

    def select(self, iteration: int, batches: Sequence[File]) -> Selection:
        """Decide which groups of `batches` to train on, by the config's filter."""
        assert self.config.filter is not None
        return select(self.storage, self.config.filter, iteration, batches)

    def train(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> Trained | None:
        """Make the update after `checkpoint`, on the groups of `batches` that `selection` kept.

        A learner that writes the new state returns it. Any other returns None, and learns its
        files through `adopt`.
        """
        iteration = checkpoint.next_iteration
        trainer = self._trainer_at(checkpoint)
        metrics, seconds = self._update(trainer, checkpoint, batches, selection)
        if not self._writes:
            return None

        if self._notices is None:
            self._notices = thread_notices(self.config, torch.get_num_threads())
            self._notices |= device_notices(self.config, self._device, trainer.policy)
        changes: dict[str, object] = {"work_seconds": seconds, "notices": self._notices}
        omits_learner = self._has_large_state() and self._may_omit_learner_after(checkpoint)
        trained = self.save(state_names(iteration), iteration, metrics, omits_learner=omits_learner)
        if omits_learner:
            update = Update(batches=tuple(batches), verdicts=selection.verdicts)
            changes["rebuild"] = checkpoint.rebuild_after(update)
        return trained.model_copy(update=changes)

    def catch_up(self, checkpoint: Checkpoint) -> bool:
        """Repeat one more of the updates that lead to a `checkpoint` without the learner's state.

        Returns whether nothing is left to repeat. A call for each lets each have its own deadline.
        """
        rebuild = checkpoint.rebuild
        if rebuild is None or checkpoint.state == self._state:
            return True
        followed, count = self._repeated or (None, 0)
        self._repeated = None
        if followed != rebuild:
            self.change(rebuild.state)
            count = 0
        assert self._trainer is not None
        update = rebuild.updates[count]
        earlier = checkpoint.model_copy(update={"iteration": rebuild.iteration + count})
        self._update(self._trainer, earlier, update.batches, Selection(verdicts=update.verdicts))
        if count + 1 < len(rebuild.updates):
            self._repeated = (rebuild, count + 1)
            return False
        # A GPU does not round in the same way twice, and the stored weights are those that count.
        self._trainer.load(read_weights(self.storage, checkpoint.weights, self._peers).tensors)
        self._state = checkpoint.state
        return True

    def save_learner(self, checkpoint: Checkpoint) -> Trained | None:
        """Write the learner's state that `checkpoint` has so far only the means to rebuild."""
        self._trainer_at(checkpoint)
        if not self._writes:
            return None
        _, name = state_names(checkpoint.iteration)
        writer = StateWriter(self.storage, self._current_state(), checkpoint.iteration, self._peers)
        learner = writer.write_learner(name)
        self._state = (checkpoint.weights, *learner)
        return Trained(
            weights=checkpoint.weights, learner=learner, weights_digest=checkpoint.weights_digest
        )

    def adopt(self, state: tuple[File, ...]) -> None:
        """Note that this learner equals the files `state`, which rank 0 has written."""
        self._state = state

    def change(self, state: tuple[File, ...]) -> Training:
        """The trainer as the files `state` have it, for the caller to change and then `save`.

        Until then it counts as equal to no file, so a failure in between causes a reload.
        """
        is_loaded = state == self._state
        self._repeated = None
        self._state = ()
        if self._trainer is not None and is_loaded:
            return self._trainer

        stored = read_state(self.storage, state, self._peers)
        if self._trainer:
            policy = self._trainer.policy
            self._trainer = None
            gc.collect()  # There may be no room for two optimisers.
            policy.load_state_dict(stored.weights)  # An algorithm may copy it when it is made.
        else:
            policy = self.agent.policies.stored_policy(stored, self._device.type, self._peers)
        # A new algorithm, since a failed update may have left attributes that no file has.
        self._trainer = self._new_trainer(policy)
        self._trainer.load(stored.tensors)
        return self._trainer

    def save(
        self,
        names: tuple[str, str],
        iteration: int,
        metrics: Metrics,
        *,
        omits_learner: bool = False,
    ) -> Trained:
        """Store the trainer's state. `names` are the files for the weights and for the rest.

        With `omits_learner`, only the weights are written.
        """
        assert self._trainer is not None
        state = self._current_state()
        writer = StateWriter(self.storage, state, iteration, self._peers)
        weights_file, learner_file = names
        weights = writer.write_weights(weights_file)
        learner: tuple[File, ...] = ()
        if not omits_learner:
            with self._pacing.working():
                learner = writer.write_learner(learner_file)
        self._state = (weights, *learner)
        resolved = self._hardware | {
            "learner threads": self.threads,
            UPDATE_PATH: self._trainer.method,
        }
        return Trained(
            weights=weights,
            learner=learner,
            weights_digest=weights_digest(state.weights, self._peers),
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

    def _new_trainer(self, policy: nn.Module) -> Training:
        """Build a trainer, and a feed with it: the old feed's data belongs to the old state."""
        if self._peers.mesh is None:  # A sharded policy has been made on the device.
            policy.to(self._device)
        trainer = self.agent.policies.trainer(policy, self._device, self._peers)
        self._feed = feed_for(self.config, self.storage, trainer)
        return trainer

    def _current_state(self) -> State:
        assert self._trainer is not None
        spec = self.agent.policies.spec(self._trainer.policy)
        return State(self._trainer.state(), spec)

    def _trainer_at(self, checkpoint: Checkpoint) -> Training:
        """Like `change`. If the checkpoint lacks the learner's state, that is rebuilt."""
        while not self.catch_up(checkpoint):
            pass
        return self.change(checkpoint.state)

    def _update(
        self,
        trainer: Training,
        checkpoint: Checkpoint,
        batches: Sequence[File],
        selection: Selection,
    ) -> tuple[Metrics, float]:
        """Make the update after `checkpoint`. Returns its metrics, and the seconds it computed."""
        if trainer.threads:
            torch.set_num_threads(trainer.threads)
        batch, stored, metrics = self._feed.read(checkpoint, batches, selection)
        started = time.perf_counter()
        # A small network's CUDA graphs and cached blocks are in nobody's way, so they stay.
        with taking_turns(self._device.type if self.agent.is_large else "cpu"):
            if batch or stored:
                metrics |= trainer.update(batch, checkpoint.next_iteration, stored)
            else:
                metrics |= {"updates": 0}
        return metrics, time.perf_counter() - started

    def _has_large_state(self) -> bool:
        """Whether the algorithm's state takes long to write. A sharded one always counts so."""
        assert self._trainer is not None
        return self._peers.mesh is not None or self._trainer.algorithm_bytes > LARGE_BYTES

    def _may_omit_learner_after(self, checkpoint: Checkpoint) -> bool:
        """Whether the learner's state need not be written after the update from `checkpoint`."""
        # A source such as DYNA trains from a state of its own, which no checkpoint keeps.
        is_kept = checkpoint.weights.path == weights_name(checkpoint.iteration)
        can_rebuild = is_kept and self.config.algorithm.reads != "replay buffer"
        is_last = checkpoint.next_iteration >= self.config.iterations
        # Sharded learners must agree, though each has a clock of its own.
        is_due = self._peers.max_over_ranks(int(self._pacing.is_due))
        return can_rebuild and not (is_last or is_due)
