"""What an update reads: the latest batch, a window over the run's own, or logged steps."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from rllib_lite.agents.feeds import Fed, Feed
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps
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

_READ_BYTES, _READ_FILES = 2**20, 128
"""Small batches are read many at a time, up to so much of the window and so many."""


def feed_for(config: Config, storage: Storage, learner: Learner[Any]) -> Feed:
    """The feed for what the algorithm says that it reads."""
    match config.algorithm.reads:
        case "latest batch":
            return _Latest(storage)
        case "replay buffer":
            return _ReplayFeed(config, cast(ReplaySettings, config.algorithm), storage, learner)
        case "offline data":
            return agent_for(config).offline_data.feed(storage, learner)


class _Latest(NamedTuple):
    storage: Storage

    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        return Fed(selected_rows(self.storage, batches, selection) if batches else None, None, {})


class _ReplayFeed:
    """The same after a resume as if it had been kept, since a step's place follows its number."""

    def __init__(
        self, config: Config, settings: ReplaySettings, storage: Storage, learner: Learner[Policy]
    ) -> None:
        self._config, self._settings = config, settings
        self._storage, self._learner = storage, learner
        self._steps = config.rollout.envs * config.rollout.steps
        self._replay: ReplayBuffer | None = None

    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        iteration = checkpoint.next_iteration
        if self._replay is None:
            self._replay = self._until(iteration, checkpoint.first_batch)
        replay, settings, before = self._replay, self._settings, self._replay.steps
        replay.add(batch := selected_rows(self._storage, batches, selection))
        if replay.steps != iteration * self._steps:
            raise InputError(
                f"{settings.type} keeps every step, so iteration {iteration} must give it one "
                f"whole batch of {self._steps} steps; it got {batch.num_steps}"
            )
        seed, size = derive_seed(self._config.seed, "replay", iteration), settings.minibatch_size
        due = settings.updates_due(before, replay.steps)
        stored = StoredSteps(replay, seed, self._learner.device, size, due, batch)
        return Fed(batch, stored, {"replay_steps": len(replay)})

    def _until(self, iteration: int, first_batch: int) -> ReplayBuffer:
        count = min(self._settings.batches_read(self._steps), self._config.iterations)
        first, policy = max(iteration - count + 1, first_batch), self._learner.policy
        replay = ReplayBuffer(policy, count * self._steps, (first - 1) * self._steps)
        files = batches_since(self._storage, first, iteration) if first < iteration else []
        together = min(max(_READ_BYTES // (self._steps * replay.step_bytes), 1), _READ_FILES)
        contents = self._storage.each(self._storage.read, files)
        for _ in range(0, len(files), together):
            some = itertools.islice(contents, together)
            replay.add(Batch(*read_joined(some, ReplayBuffer.fields(policy))))
        return replay
