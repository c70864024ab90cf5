"""The feed of an offline run: logged steps, from the run's copy of `offline.data`."""

from collections.abc import Sequence

import numpy as np

from rllib_lite.agents.feeds import Fed
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps, step_bytes
from rllib_lite.algorithms.reward_scaling import RewardStatistics
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import OfflineSettings
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.filters.scores import Episodes, score_groups
from rllib_lite.filters.selection import KEPT, judge
from rllib_lite.policies.policy import Policy
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import HELD_OUT
from rllib_lite.storage.records import Checkpoint, File, Metrics, Selection

_Kept = dict[File, np.ndarray]
"""The length of each row that the filter keeps, and 0 for the others."""


class LoggedFeed:
    """Holds all files that there is room for, and otherwise other ones in each iteration."""

    def __init__(
        self,
        config: Config,
        settings: OfflineSettings,
        offline: OfflineConfig,
        storage: Storage,
        learner: Learner[Policy],
    ) -> None:
        self._config, self._settings = config, settings
        self._storage, self._learner = storage, learner
        self._room = offline.memory_mib * 2**20 // step_bytes(learner.policy)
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
        policy = self._learner.policy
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
