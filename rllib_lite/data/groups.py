"""Rows gathered into episodes and groups, for filters and group estimators alike."""

from __future__ import annotations

import numpy as np

from rllib_lite.data.batch import Batch

_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


class Groups:
    """Which episode each row belongs to, and which group each episode.

    Groups go by id, in rising order. Rows are one episode if both of their ids agree.
    """

    def __init__(self, group_ids: np.ndarray, episode_ids: np.ndarray | None = None) -> None:
        self.ids, self.group_of_row = np.unique(group_ids, return_inverse=True)
        rows = len(group_ids)
        within = np.arange(rows) if episode_ids is None else episode_ids
        pairs = self.group_of_row * rows + np.unique(within, return_inverse=True)[1]
        _, first_row, self.episode_of_row = np.unique(pairs, return_index=True, return_inverse=True)
        self.group_of_episode = self.group_of_row[first_row]
        self.sizes = np.bincount(self.group_of_episode, minlength=len(self.ids))
        # Episodes are numbered group by group, so each group is one stretch of them.
        self.starts = np.cumsum(self.sizes) - self.sizes

    @classmethod
    def of(cls, batch: Batch) -> Groups:
        episodes = batch.rows.get("episode_id", None)
        return cls(
            batch.rows["group_id"].cpu().numpy(),
            None if episodes is None else episodes.cpu().numpy(),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum each episode's rows: [rows] -> [episodes]."""
        return np.bincount(self.episode_of_row, values, len(self.group_of_episode))

    def mean(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """[episodes] -> [groups], and exactly zero where only rounding says otherwise.

        An episode's magnitude is the sum of the absolute values that were added up for it.
        Rounding those to float32 moved the total by at most half an epsilon of that.
        """
        means = np.add.reduceat(values, self.starts) / self.sizes
        return np.where(np.abs(means) <= self._residue(magnitudes) / 2, 0.0, means)

    def deviations(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Each episode's distance from its group's mean; exactly zero in a tied group."""
        spread = np.maximum.reduceat(values, self.starts) - np.minimum.reduceat(values, self.starts)
        tied = (spread <= self._residue(magnitudes))[self.group_of_episode]
        return np.where(tied, 0.0, values - self.mean(values, magnitudes)[self.group_of_episode])

    def std(self, values: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """The sample standard deviation, [episodes] -> [groups]. Zero for a group of one."""
        squares = np.add.reduceat(self.deviations(values, magnitudes) ** 2, self.starts)
        return np.sqrt(squares / np.maximum(self.sizes - 1, 1))

    def _residue(self, magnitudes: np.ndarray) -> np.ndarray:
        return _FLOAT32_EPSILON * np.maximum.reduceat(magnitudes, self.starts)
