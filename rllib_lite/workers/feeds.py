"""What an update reads: the latest batch, a window over the run's own, or logged steps."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps, step_bytes
from rllib_lite.algorithms.reward_scaling import RewardStatistics
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import OfflineSettings, ReplaySettings
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data.arrow import read_joined
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.filters.scores import Episodes, score_groups
from rllib_lite.filters.selection import KEPT, judge
from rllib_lite.storage import Storage
from rllib_lite.storage.history import batches_since
from rllib_lite.storage.layout import HELD_OUT
from rllib_lite.storage.records import Checkpoint, File, Metrics, Selection
from rllib_lite.workers.agents import agent_for
from rllib_lite.workers.filtering import selected_rows

_READ_BYTES, _READ_FILES = 2**20, 128
"""Small batches are read many at a time, up to so much of the window and so many."""
_Kept = dict[File, np.ndarray]
"""The length of each row that the filter keeps, and 0 for the others."""


class Fed(NamedTuple):
    collected: Batch | None
    stored: StoredSteps | None
    metrics: Metrics


class Feed(Protocol):
    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        """The data for the update after `checkpoint`. Iterations come in order, from any."""


def feed_for(config: Config, storage: Storage, learner: Learner) -> Feed:
    if examples := agent_for(config).examples:
        return _Examples(functools.partial(examples.of_iteration, learner.policy, storage))
    if isinstance(config.algorithm, ReplaySettings):
        return _Window(config, config.algorithm, storage, learner)
    if isinstance(config.algorithm, OfflineSettings) and config.offline:
        return _Logs(config, config.algorithm, config.offline, storage, learner)
    return _Latest(storage)


class _Latest(NamedTuple):
    storage: Storage

    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        return Fed(selected_rows(self.storage, batches, selection) if batches else None, None, {})


class _Examples:
    def __init__(self, opened: Callable[[Sequence[File]], Callable[[int], Any]]) -> None:
        self._opened = functools.cache(opened)

    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        return Fed(None, self._opened(tuple(batches))(checkpoint.next_iteration), {})


class _Window:
    """The same after a resume as if it had been kept, since a step's place follows its number."""

    def __init__(
        self, config: Config, settings: ReplaySettings, storage: Storage, learner: Learner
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
        first, policy = max(iteration - count + 1, first_batch), self._learner.control
        replay = ReplayBuffer(policy, count * self._steps, (first - 1) * self._steps)
        files = batches_since(self._storage, first, iteration) if first < iteration else []
        together = min(max(_READ_BYTES // (self._steps * replay.step_bytes), 1), _READ_FILES)
        contents = self._storage.each(self._storage.read, files)
        for _ in range(0, len(files), together):
            some = itertools.islice(contents, together)
            replay.add(Batch(*read_joined(some, ReplayBuffer.fields(policy))))
        return replay


class _Logs:
    """Holds all files that there is room for, and otherwise other ones in each iteration."""

    def __init__(
        self,
        config: Config,
        settings: OfflineSettings,
        offline: OfflineConfig,
        storage: Storage,
        learner: Learner,
    ) -> None:
        self._config, self._settings = config, settings
        self._storage, self._learner = storage, learner
        self._room = offline.memory_mib * 2**20 // step_bytes(learner.control)
        self._kept: _Kept | None = None
        self._metrics: Metrics = {}
        self._held_out: ReplayBuffer | None = None
        self._rewards = RewardStatistics()
        self._training: tuple[list[File], ReplayBuffer | None] = [], None

    def read(self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection) -> Fed:
        iteration = checkpoint.next_iteration
        if self._kept is None:
            held_out = [file for file in batches if file.path.startswith(HELD_OUT)]
            kept, _ = self._filtered(held_out)
            self._held_out = self._load(self._some(kept, self._room // 8, 0), kept)
            training = [file for file in batches if not file.path.startswith(HELD_OUT)]
            self._kept, self._metrics = self._filtered(training)
        if (files := self._some(self._kept, self._room, iteration)) != self._training[0]:
            self._training = [], None  # Makes room first.
            self._training = files, self._load(files, self._kept, observes=iteration == 1)
        if not (replay := self._training[1]):
            raise InputError(
                "the filter keeps no episode of offline.data to train on. It ranks only those "
                "that are logged from their start to their end; keep a larger share, or set "
                "filter=null"
            )
        settings, seed = self._settings, derive_seed(self._config.seed, "replay", iteration)
        given = seed, self._learner.device, settings.minibatch_size, settings.updates
        stored = StoredSteps(replay, *given, None, self._held_out, self._rewards)
        return Fed(None, stored, self._metrics | {"logged_steps": len(replay)})

    def _filtered(self, files: Sequence[File]) -> tuple[_Kept, Metrics]:
        """Each row is an episode and a group. A part of one has the return NaN, and no rank."""
        if not files:
            return {}, {}
        metrics: Metrics = {}
        lengths, scores, rules = [], [], self._config.filter
        for batch in map(self._batch, files):
            lengths.append(batch.lengths.numpy())
            if rules:
                episodes, totals = Episodes(batch), batch.rows["episode_return"].numpy()
                episodes.returns = np.nan_to_num(totals)
                scores.append(score_groups(episodes, rules.metric) + 0 * totals)
        kept = np.concatenate(lengths)
        if rules:
            every = np.concatenate(scores)
            ranked = np.flatnonzero(np.isfinite(every))
            chosen = ranked[judge(every[ranked], rules.for_any_counts()) == KEPT]
            kept *= np.isin(np.arange(len(kept)), chosen)
            metrics = {
                "groups": len(kept),
                "groups_kept": len(chosen),
                "groups_zero": 0 if rules.include_zero else int((every == 0).sum()),
                "score_mean": float(every[ranked].mean()) if len(chosen) else 0,
                "kept_score_mean": float(every[chosen].mean()) if len(chosen) else 0,
            }
        each = zip(files, np.split(kept, np.cumsum([*map(len, lengths)])[:-1]), strict=True)
        return {file: own for file, own in each if own.any()}, metrics

    def _some(self, kept: _Kept, room: int, iteration: int) -> list[File]:
        """Random files that have at most `room` steps together, or else one."""
        rng = np.random.default_rng(derive_seed(self._config.seed, "logs", iteration))
        files, order = list(kept), rng.permutation(len(kept))
        steps = np.cumsum([kept[files[at]].sum() for at in order])
        return [files[at] for at in sorted(order[: max((steps <= room).sum(), 1)])]

    def _load(
        self, files: Sequence[File], kept: _Kept, *, observes: bool = False
    ) -> ReplayBuffer | None:
        policy = self._learner.control
        replay = ReplayBuffer(policy, sum(int(kept[file].sum()) for file in files))
        for file in files:
            lengths = kept[file]
            batch = self._batch(file)
            replay.add(batch := batch if lengths.all() else batch[lengths > 0])
            if observes:
                self._rewards.add(batch)
                on_device = batch.to(self._learner.device).steps
                policy.observe([on_device[leaf.key("obs")] for leaf in policy.tree.leaves])
        return replay or None

    def _batch(self, file: File) -> Batch:
        return Batch.read(self._storage.fetch(file))
