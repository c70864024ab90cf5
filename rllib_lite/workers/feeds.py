"""The data that a learner gives to each update: the latest batch, a replay buffer, or logs.

The algorithm's settings say which of these it reads. A feed builds it from the run's stored files,
so a learner that starts in the middle of a run gives the same data as one that ran throughout.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from rllib_lite.agents.feeds import Feed, UpdateData
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps
from rllib_lite.algorithms.trainer import Trainer, Training
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import ReplaySettings
from rllib_lite.data.arrow import read_joined
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.policies.policy import Policy
from rllib_lite.storage import Storage
from rllib_lite.storage.history import batches_since
from rllib_lite.storage.records import Checkpoint, File, Selection
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.filtering import selected_rows

# To refill a replay buffer, small batches are read and joined many at a time, within these limits.
_READ_BYTES = 2**20
_READ_FILES = 128


def feed_for(config: Config, storage: Storage, trainer: Training) -> Feed:
    """The feed for what the algorithm says that it reads."""
    if config.algorithm.reads == "latest batch":
        return _LatestBatchFeed(storage)
    assert isinstance(trainer, Trainer)  # Several agents learn only from the latest batch.
    if config.algorithm.reads == "replay buffer":
        return _ReplayFeed(config, cast(ReplaySettings, config.algorithm), storage, trainer.learner)
    return agent_for(config).offline_data.feed(storage, trainer.learner)


class _LatestBatchFeed(NamedTuple):
    """The feed of an on-policy algorithm."""

    storage: Storage

    def read(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> UpdateData:
        """This iteration's rollouts, less those that the filter dropped."""
        batch = selected_rows(self.storage, batches, selection) if batches else None
        return UpdateData(batch, None, {})


class _ReplayFeed:
    """A replay buffer. After a resume it is rebuilt from the stored rollouts.

    Its contents are then identical, since a step's place in the buffer follows from its number.
    """

    def __init__(
        self, config: Config, settings: ReplaySettings, storage: Storage, learner: Learner[Policy]
    ) -> None:
        self._config = config
        self._settings = settings
        self._storage = storage
        self._learner = learner
        self._batch_steps = config.rollout.envs * config.rollout.steps
        self._buffer: ReplayBuffer | None = None

    def read(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> UpdateData:
        """Add this iteration's rollouts to the buffer, and offer the buffer for sampling."""
        iteration = checkpoint.next_iteration
        if self._buffer is None:
            self._buffer = self._buffer_before(iteration, checkpoint.first_batch)
        buffer = self._buffer
        settings = self._settings

        steps_before = buffer.steps
        batch = selected_rows(self._storage, batches, selection)
        buffer.add(batch)
        if buffer.steps != iteration * self._batch_steps:
            raise InputError(
                f"{settings.type} keeps every step, so iteration {iteration} must give it one "
                f"whole batch of {self._batch_steps} steps; it got {batch.num_steps}"
            )

        seed = derive_seed(self._config.seed, "replay", iteration)
        updates = settings.updates_due(steps_before, buffer.steps)
        device = self._learner.device
        stored = StoredSteps(buffer, seed, device, settings.minibatch_size, updates, batch)
        return UpdateData(batch, stored, {"replay_steps": len(buffer)})

    def _buffer_before(self, iteration: int, first_batch: int) -> ReplayBuffer:
        """A buffer with the earlier batches that `iteration` reads, from `first_batch` at most."""
        policy = self._learner.policy
        batch_steps = self._batch_steps
        batches_held = min(self._settings.batches_read(batch_steps), self._config.iterations)
        oldest = max(iteration - batches_held + 1, first_batch)
        skipped_steps = (oldest - 1) * batch_steps
        buffer = ReplayBuffer(policy, batches_held * batch_steps, skipped_steps)

        files = batches_since(self._storage, oldest, iteration) if oldest < iteration else []
        batch_bytes = batch_steps * buffer.step_bytes
        files_at_once = min(max(_READ_BYTES // batch_bytes, 1), _READ_FILES)
        contents = self._storage.each(self._storage.read, files)
        for _ in range(0, len(files), files_at_once):
            next_contents = itertools.islice(contents, files_at_once)
            buffer.add(Batch(*read_joined(next_contents, ReplayBuffer.fields(policy))))
        return buffer
