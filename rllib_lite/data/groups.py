"""Gathering a batch's rows into episodes and groups, and statistics within each group.

A row is a trajectory segment, so an episode may have several. A group is the episodes that are
compared with each other. The filters and the group estimators of advantages both use this.
"""

from __future__ import annotations

import numpy as np

from rllib_lite.data.batch import Batch

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class Groups:
    """Which episode each row belongs to, and which group each episode.

    Groups go by id, in rising order. Rows are one episode if both of their ids agree.

    Args:
        group_ids: The id of each row's group.
        episode_ids: The id of each row's episode. Without these, each row is an episode.

    Attributes:
        ids: The id of each group.
        sizes: The number of episodes in each group.
        starts: The index of each group's first episode. Its other episodes follow directly.
    """

    def __init__(self, group_ids: np.ndarray, episode_ids: np.ndarray | None = None) -> None:
        self.ids, self.group_of_row = np.unique(group_ids, return_inverse=True)
        rows = len(group_ids)
        if episode_ids is None:
            episode_ids = np.arange(rows)
        _, episode_ranks = np.unique(episode_ids, return_inverse=True)
        # One number for each pair of group and episode, which sorts by the group first.
        pairs = self.group_of_row * rows + episode_ranks
        _, first_row, self.episode_of_row = np.unique(pairs, return_index=True, return_inverse=True)
        self.group_of_episode = self.group_of_row[first_row]
        self.sizes = np.bincount(self.group_of_episode, minlength=len(self.ids))
        self.starts = np.cumsum(self.sizes) - self.sizes

    @classmethod
    def of(cls, batch: Batch) -> Groups:
        """The groups of `batch`, by its fields `group_id` and, if it has that, `episode_id`."""
        group_ids = batch.rows["group_id"].cpu().numpy()
        episode_ids = batch.rows.get("episode_id", None)
        if episode_ids is None:
            return cls(group_ids)
        return cls(group_ids, episode_ids.cpu().numpy())

    def __len__(self) -> int:
        return len(self.ids)

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum each episode's rows: [rows] -> [episodes]."""
        return np.bincount(self.episode_of_row, values, len(self.group_of_episode))

    def mean(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Each group's mean, [episodes] -> [groups]. Exactly zero if only rounding says otherwise.

        An episode's magnitude is the sum of the absolute values that were added up for it.
        Rounding those to float32 moved the total by at most half an epsilon of that.
        """
        means = np.add.reduceat(values, self.starts) / self.sizes
        return np.where(np.abs(means) <= self._rounding_error(magnitudes) / 2, 0.0, means)

    def deviations(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Each episode's distance from its group's mean; exactly zero in a tied group."""
        highest = np.maximum.reduceat(values, self.starts)
        lowest = np.minimum.reduceat(values, self.starts)
        is_tied = highest - lowest <= self._rounding_error(magnitudes)
        deviations = values - self.mean(values, magnitudes)[self.group_of_episode]
        return np.where(is_tied[self.group_of_episode], 0.0, deviations)

    def std(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """The sample standard deviation, [episodes] -> [groups]. Zero for a group of one."""
        squares = np.add.reduceat(self.deviations(values, magnitudes) ** 2, self.starts)
        return np.sqrt(squares / np.maximum(self.sizes - 1, 1))

    def _rounding_error(self, magnitudes: np.ndarray) -> np.ndarray:
        """For each group, how far apart rounding to float32 can have put two equal values."""
        return _FLOAT32_EPSILON * np.maximum.reduceat(magnitudes, self.starts)
