"""The feed of an offline run: logged steps, from the run's copy of `offline.data`.

It runs on the learner. It applies the run's filter to the logged episodes, and loads the ones
that are kept into a replay buffer, from which the algorithm draws its minibatches.
"""

from collections.abc import Sequence

import numpy as np

from rllib_lite.agents.feeds import UpdateData
from rllib_lite.algorithms.learner import Learner
from rllib_lite.algorithms.off_policy.replay import ReplayBuffer, StoredSteps, step_bytes
from rllib_lite.algorithms.reward_scaling import RewardStatistics
from rllib_lite.base.seeds import derive_seed
from rllib_lite.config import Config
from rllib_lite.config.sections.algorithms import OfflineSettings
from rllib_lite.config.sections.filtering import FilterConfig
from rllib_lite.config.sections.offline import OfflineConfig
from rllib_lite.data.batch import Batch
from rllib_lite.errors import InputError
from rllib_lite.filters.scores import Episodes, score_groups
from rllib_lite.filters.selection import KEPT, judge
from rllib_lite.policies.policy import Policy
from rllib_lite.storage import Storage
from rllib_lite.storage.layout import is_held_out_log
from rllib_lite.storage.records import Checkpoint, File, Metrics, Selection

_KeptLengths = dict[File, np.ndarray]
"""For each file, the length of each row that the filter keeps, and 0 for its other rows."""
_HELD_OUT_DIVISOR = 8
"""The held-out steps may take an eighth as much memory as the steps that are trained on."""


class LoggedFeed:
    """The `Feed` of logged steps.

    If all files fit into `offline.memory_mib`, they are loaded once. Otherwise each iteration
    loads another random choice of them.
    """

    def __init__(
        self,
        config: Config,
        settings: OfflineSettings,
        offline: OfflineConfig,
        storage: Storage,
        learner: Learner[Policy],
    ) -> None:
        self._config = config
        self._settings = settings
        self._storage = storage
        self._learner = learner
        self._capacity = offline.memory_mib * 2**20 // step_bytes(learner.policy)
        """How many steps may be in memory for training."""
        self._kept_lengths: _KeptLengths | None = None
        self._filter_metrics: Metrics = {}
        self._held_out: ReplayBuffer | None = None
        self._reward_statistics = RewardStatistics()
        self._loaded_files: list[File] = []
        self._replay: ReplayBuffer | None = None

    def read(
        self, checkpoint: Checkpoint, batches: Sequence[File], selection: Selection
    ) -> UpdateData:
        """The logged steps for the update after `checkpoint`. `batches` are all files of logs."""
        iteration = checkpoint.next_iteration
        if self._kept_lengths is None:
            held_out_files = [file for file in batches if is_held_out_log(file.path)]
            training_files = [file for file in batches if not is_held_out_log(file.path)]
            self._held_out = self._load_held_out(held_out_files)
            self._kept_lengths, self._filter_metrics = self._apply_filter(training_files)

        files = self._choose_files(self._kept_lengths, self._capacity, iteration)
        if files != self._loaded_files:
            self._loaded_files = []
            self._replay = None  # Frees the old buffer before the new one is allocated.
            self._replay = self._load(files, self._kept_lengths, updates_statistics=iteration == 1)
            self._loaded_files = files
        if not self._replay:
            raise InputError(
                "the filter keeps no episode of offline.data to train on. It ranks only those "
                "that are logged from their start to their end; keep a larger share, or set "
                "filter=null"
            )

        stored = StoredSteps(
            self._replay,
            derive_seed(self._config.seed, "replay", iteration),
            self._learner.device,
            self._settings.minibatch_size,
            self._settings.updates,
            None,  # An offline run has no latest batch.
            self._held_out,
            self._reward_statistics,
        )
        return UpdateData(None, stored, self._filter_metrics | {"logged_steps": len(self._replay)})

    def _load_held_out(self, files: Sequence[File]) -> ReplayBuffer | None:
        """The steps that are never trained on. Every iteration gets the same ones."""
        kept_lengths, _ = self._apply_filter(files)
        capacity = self._capacity // _HELD_OUT_DIVISOR
        return self._load(self._choose_files(kept_lengths, capacity, iteration=0), kept_lengths)

    def _apply_filter(self, files: Sequence[File]) -> tuple[_KeptLengths, Metrics]:
        """Rank the rows of all `files` together. A file with no kept row is left out."""
        if not files:
            return {}, {}
        filter_config = self._config.filter
        lengths_by_file = []
        scores_by_file = []
        for file in files:
            batch = self._read_batch(file)
            lengths_by_file.append(batch.lengths.numpy())
            if filter_config:
                scores_by_file.append(_row_scores(batch, filter_config))

        lengths = np.concatenate(lengths_by_file)
        metrics: Metrics = {}
        if filter_config:
            is_kept, metrics = _select_rows(np.concatenate(scores_by_file), filter_config)
            lengths[~is_kept] = 0

        file_ends = np.cumsum([len(file_lengths) for file_lengths in lengths_by_file])
        kept_lengths = {
            file: file_lengths
            for file, file_lengths in zip(files, np.split(lengths, file_ends[:-1]), strict=True)
            if file_lengths.any()
        }
        return kept_lengths, metrics

    def _choose_files(
        self, kept_lengths: _KeptLengths, capacity: int, iteration: int
    ) -> list[File]:
        """Random files with at most `capacity` kept steps together, but at least one file."""
        rng = np.random.default_rng(derive_seed(self._config.seed, "logs", iteration))
        files = list(kept_lengths)
        order = rng.permutation(len(files))
        cumulative_steps = np.cumsum([kept_lengths[files[index]].sum() for index in order])
        count = max((cumulative_steps <= capacity).sum(), 1)
        return [files[index] for index in sorted(order[:count])]

    def _load(
        self, files: Sequence[File], kept_lengths: _KeptLengths, *, updates_statistics: bool = False
    ) -> ReplayBuffer | None:
        """A replay buffer with the kept rows of `files`, or None if there are none.

        With `updates_statistics`, the rows also count towards the statistics by which rewards and
        observations are standardised.
        """
        policy = self._learner.policy
        total_steps = sum(int(kept_lengths[file].sum()) for file in files)
        replay = ReplayBuffer(policy, total_steps)
        for file in files:
            lengths = kept_lengths[file]
            batch = self._read_batch(file)
            if not lengths.all():
                batch = batch[lengths > 0]
            replay.add(batch)
            if updates_statistics:
                self._reward_statistics.add(batch)
                on_device = batch.to(self._learner.device).steps
                policy.observe([on_device[leaf.key("obs")] for leaf in policy.tree.leaves])
        return replay if len(replay) else None

    def _read_batch(self, file: File) -> Batch:
        return Batch.read(self._storage.fetch(file))


def _row_scores(batch: Batch, filter_config: FilterConfig) -> np.ndarray:
    """The filter's score for each row of logs, where a row is an episode and a group.

    A row that is only part of an episode has the return NaN, and gets the score NaN.
    """
    episodes = Episodes(batch)
    returns = batch.rows["episode_return"].numpy()
    episodes.returns = np.nan_to_num(returns)  # `score_groups` refuses NaN.
    scores = score_groups(episodes, filter_config.metric)
    return np.where(np.isfinite(returns), scores, np.nan)


def _select_rows(scores: np.ndarray, filter_config: FilterConfig) -> tuple[np.ndarray, Metrics]:
    """Whether each row is kept, and the filter's metrics. A row that scores NaN is not ranked."""
    ranked_rows = np.flatnonzero(np.isfinite(scores))
    verdicts = judge(scores[ranked_rows], filter_config.for_any_counts())
    kept_rows = ranked_rows[verdicts == KEPT]
    is_kept = np.zeros(len(scores), bool)
    is_kept[kept_rows] = True
    metrics: Metrics = {
        "groups": len(scores),
        "groups_kept": len(kept_rows),
        "groups_zero": 0 if filter_config.include_zero else int((scores == 0).sum()),
        "score_mean": float(scores[ranked_rows].mean()) if len(kept_rows) else 0,
        "kept_score_mean": float(scores[kept_rows].mean()) if len(kept_rows) else 0,
    }
    return is_kept, metrics
