"""The filter's first step: one score for each group of a `Batch` or a `DataProto`.

`filter.metric` names a built-in score, or a function of the user's that takes a `Group`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rllib_lite.base.import_strings import import_callable
from rllib_lite.data.batch import Batch
from rllib_lite.data.groups import Groups
from rllib_lite.data.proto import REWARDS, DataProto
from rllib_lite.errors import InputError


@dataclass(frozen=True)
class Group:
    """What a user's metric is given: a group's id, and the return and length of each episode."""

    id: Any
    returns: np.ndarray
    lengths: np.ndarray
    _source: Batch | DataProto
    _groups: Groups
    _position: int

    @property
    def rows(self) -> Batch | DataProto:
        """The group's rows, with every field."""
        return self._source[self._groups.group_of_row == self._position]


class Episodes:
    """The quantities that scores are made of, with one entry for each episode of `source`.

    Each is worked out when it is first asked for.
    """

    def __init__(self, source: Batch | DataProto) -> None:
        self.source = source
        if isinstance(source, Batch):
            self.groups = Groups.of(source)
        elif "group_ids" in source.non_tensor_batch:
            arrays = source.non_tensor_batch
            self.groups = Groups(arrays["group_ids"], arrays.get("episode_ids"))
        else:
            raise InputError(
                "the DataProto has no group_ids in non_tensor_batch; give each row its group's id"
            )

    @cached_property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return self._sum(self._field("reward", REWARDS))

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """The sum of each episode's absolute rewards, which bounds the rounding in its return."""
        return self._sum(self._field("reward", REWARDS).abs())

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of each episode's steps that carry loss."""
        return self._sum(self._field("loss_mask"))

    @cached_property
    def entropies(self) -> np.ndarray:
        """The policy's mean entropy over each episode's steps that carry loss."""
        entropy = self._field("entropy", "entropys")
        mask = self._field("loss_mask")
        if mask.ndim == 2:  # RAGEN's entropies start at the second token; its mask may not.
            mask = mask[:, -entropy.shape[1] :]
        entropy_sums = self._sum(torch.where(mask.bool(), entropy, 0))
        return entropy_sums / np.maximum(self._sum(mask), 1)

    def _field(self, *names: str) -> torch.Tensor:
        """The step field with one of `names`: the name in a `Batch`, then that in a `DataProto`.

        Each kind of source is searched for its own name first.
        """
        source = self.source
        if isinstance(source, Batch):
            fields = source.steps
            for name in names:
                if name in fields:
                    return fields[name]
        else:
            fields = source.batch
            for name in reversed(names):
                if name in fields:
                    return source.per_step(name)
        raise InputError(
            f"the filter needs {' or '.join(names)}, but the batch has only {list(fields.keys())}"
        )

    def _sum(self, values: torch.Tensor) -> np.ndarray:
        """Sum a step field over each episode, in float64."""
        if isinstance(self.source, Batch):
            row_sums = self.source.sum_per_row(values)
        else:
            row_sums = values.detach().cpu().double().sum(1).numpy()
        return self.groups.per_episode(row_sums)


def _built_in_scores(episodes: Episodes, metric: str) -> np.ndarray | None:
    """Each group's score by the built-in `metric`, or None if there is none of that name."""
    groups = episodes.groups
    match metric:
        case "reward_variance":  # Ranks by the standard deviation despite its name, as RAGEN does.
            return groups.std(episodes.returns, episodes.magnitudes)
        case "reward":
            return groups.mean(episodes.returns, episodes.magnitudes)
        case "reward_sum":
            return groups.mean(episodes.returns, episodes.magnitudes) * groups.sizes
        case "entropy":
            return groups.mean(episodes.entropies, np.abs(episodes.entropies))
        case "entropy_variance":
            return groups.std(episodes.entropies, np.abs(episodes.entropies))
        case "length":
            return groups.mean(episodes.lengths, np.zeros_like(episodes.lengths))
    return None


def score_groups(episodes: Episodes, metric: str | Callable[[Group], float]) -> np.ndarray:
    """A finite float64 for each group, in the order of their ids.

    `metric` is the name of a built-in score, a user's function, or that function as module:name.
    """
    scores = _built_in_scores(episodes, metric) if isinstance(metric, str) else None
    if scores is None:
        function = import_callable(metric, "filter.metric") if isinstance(metric, str) else metric
        positions = range(len(episodes.groups))
        scores = np.array([_users_score(function, episodes, position) for position in positions])
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        first = np.argmin(is_finite)
        raise InputError(
            f"group {episodes.groups.ids[first]} scores {scores[first]}; its rewards and "
            "filter.metric must give finite numbers"
        )
    return scores


def _users_score(function: Callable[[Group], float], episodes: Episodes, position: int) -> float:
    """What the user's `function` gives for the group at `position`."""
    groups = episodes.groups
    start = groups.starts[position]
    stop = start + groups.sizes[position]
    # Copies, since the function may change them.
    returns = episodes.returns[start:stop].copy()
    lengths = episodes.lengths[start:stop].copy()
    group = Group(groups.ids[position], returns, lengths, episodes.source, groups, position)
    score = function(group)
    try:
        return float(score)
    except (TypeError, ValueError):
        raise InputError(f"filter.metric returned {score!r}; return one number") from None
