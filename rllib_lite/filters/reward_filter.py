"""The rollout filter, which keeps the groups of episodes that are worth training on.

`scores.py` gives each group a score, and `selection.py` turns the scores into verdicts. This
module joins the two, and reports metrics on the choice.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rllib_lite.base.intervals import variance_ratio
from rllib_lite.config.sections.filtering import RolloutFilterConfig
from rllib_lite.data.batch import Batch
from rllib_lite.data.proto import DataProto
from rllib_lite.errors import InputError
from rllib_lite.filters.scores import Episodes, score_groups
from rllib_lite.filters.selection import KEPT, ZERO_SCORE, judge

Rows = TypeVar("Rows", Batch, DataProto)


@dataclass(frozen=True)
class Verdicts:
    """The filter's decision on each group, in the order of their ids."""

    episodes: Episodes
    scores: np.ndarray
    verdicts: np.ndarray
    """For each group `KEPT`, `ZERO_SCORE` or `RANKED_OUT`."""

    @property
    def kept(self) -> np.ndarray:
        """Whether each group is kept."""
        return np.asarray(self.verdicts == KEPT)

    def metrics(self) -> dict[str, float]:
        """How many groups are kept, and how their scores and returns compare with all groups'."""
        is_kept = self.kept
        episodes = self.episodes
        stds = episodes.groups.std(episodes.returns, episodes.magnitudes)
        return {
            "groups": len(is_kept),
            "groups_kept": int(is_kept.sum()),
            "groups_zero": int((self.verdicts == ZERO_SCORE).sum()),
            "kept_ratio": _mean(is_kept),
            "score_mean": _mean(self.scores),
            "kept_score_mean": _mean(self.scores[is_kept]),
            "in_group_std": _mean(stds),
            "kept_in_group_std": _mean(stds[is_kept]),
            "variance_ratio": variance_ratio(len(is_kept), (stds**2).sum(), (stds**4).sum()),
        }


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def judge_groups(batch: Batch | DataProto, config: RolloutFilterConfig) -> Verdicts:
    """Score each group of `batch`, and decide which of them `config` keeps."""
    episodes = Episodes(batch)
    groups = episodes.groups
    if config.num_groups not in (None, len(groups)):
        raise InputError(
            f"num_groups is {config.num_groups} but the batch holds {len(groups)} groups; "
            "correct it or leave it out"
        )
    if config.group_size:
        wrong_sized = np.flatnonzero(groups.sizes != config.group_size)
        if len(wrong_sized):
            first = wrong_sized[0]
            raise InputError(
                f"group_size is {config.group_size} but group {groups.ids[first]} holds "
                f"{groups.sizes[first]} episodes; correct it or leave it out"
            )
    scores = score_groups(episodes, config.metric)
    return Verdicts(episodes, scores, judge(scores, config))


class RewardRolloutFilter:
    """Keeps the groups of a batch that `config` asks for. docs/filters.md has the rules."""

    def __init__(self, config: RolloutFilterConfig) -> None:
        self.config = config

    def filter(self, batch: Rows) -> tuple[Rows, dict[str, float]]:
        """A new batch with the kept groups' rows in their order, and metrics on the choice."""
        verdicts = judge_groups(batch, self.config)
        is_row_kept = verdicts.kept[verdicts.episodes.groups.group_of_row]
        return batch[is_row_kept], verdicts.metrics()
