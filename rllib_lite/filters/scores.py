"""One score for each group of a `Batch` or a `DataProto`."""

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
    """What a user's metric is given. The arrays have one entry per episode."""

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
    """The per-episode figures that scores are made of, each worked out when first asked for."""

    def __init__(self, source: Batch | DataProto) -> None:
        self.source = source
        if isinstance(source, Batch):
            self.groups = Groups.of(source)
        elif "group_ids" in (ids := source.non_tensor_batch):
            self.groups = Groups(ids["group_ids"], ids.get("episode_ids"))
        else:
            raise InputError(
                "the DataProto has no group_ids in non_tensor_batch; give each row its group's id"
            )

    @cached_property
    def returns(self) -> np.ndarray:
        return self._sum(self._field("reward", REWARDS))

    @cached_property
    def magnitudes(self) -> np.ndarray:
        return self._sum(self._field("reward", REWARDS).abs())

    @cached_property
    def lengths(self) -> np.ndarray:
        """Steps that carry loss."""
        return self._sum(self._field("loss_mask"))

    @cached_property
    def entropies(self) -> np.ndarray:
        """The mean over the steps that carry loss."""
        entropy, mask = self._field("entropy", "entropys"), self._field("loss_mask")
        if mask.ndim == 2:  # RAGEN's entropies start at the second token; its mask may not.
            mask = mask[:, -entropy.shape[1] :]
        return self._sum(torch.where(mask.bool(), entropy, 0)) / np.maximum(self._sum(mask), 1)

    def _field(self, *names: str) -> torch.Tensor:
        source = self.source
        fields = source.steps if isinstance(source, Batch) else source.batch
        for name in names if isinstance(source, Batch) else reversed(names):
            if name in fields:
                return fields[name] if isinstance(source, Batch) else source.per_step(name)
        raise InputError(
            f"the filter needs {' or '.join(names)}, but the batch has only {list(fields.keys())}"
        )

    def _sum(self, values: torch.Tensor) -> np.ndarray:
        if isinstance(self.source, Batch):
            return self.groups.per_episode(self.source.sum_per_row(values))
        return self.groups.per_episode(values.detach().cpu().double().sum(1).numpy())


_SCORES: dict[str, Callable[[Episodes], np.ndarray]] = {
    # Ranks by the standard deviation despite its name, as RAGEN does.
    "reward_variance": lambda e: e.groups.std(e.returns, e.magnitudes),
    "reward": lambda e: e.groups.mean(e.returns, e.magnitudes),
    "reward_sum": lambda e: e.groups.mean(e.returns, e.magnitudes) * e.groups.sizes,
    "entropy": lambda e: e.groups.mean(e.entropies, np.abs(e.entropies)),
    "entropy_variance": lambda e: e.groups.std(e.entropies, np.abs(e.entropies)),
    "length": lambda e: e.groups.mean(e.lengths, np.zeros_like(e.lengths)),
}


def score_groups(episodes: Episodes, metric: str | Callable[[Group], float]) -> np.ndarray:
    """A finite float64 for each group, in the order of their ids."""
    if isinstance(metric, str) and metric in _SCORES:
        scores = _SCORES[metric](episodes)
    else:
        function = import_callable(metric, "filter.metric") if isinstance(metric, str) else metric
        scores = np.array([_call(function, episodes, at) for at in range(len(episodes.groups))])
    if not (finite := np.isfinite(scores)).all():
        first = np.argmin(finite)
        raise InputError(
            f"group {episodes.groups.ids[first]} scores {scores[first]}; its rewards and "
            "filter.metric must give finite numbers"
        )
    return scores


def _call(function: Callable[[Group], float], episodes: Episodes, position: int) -> float:
    groups = episodes.groups
    own = slice(groups.starts[position], groups.starts[position] + groups.sizes[position])
    returns, lengths = episodes.returns[own].copy(), episodes.lengths[own].copy()
    score = function(
        Group(groups.ids[position], returns, lengths, episodes.source, groups, position)
    )
    try:
        return float(score)
    except (TypeError, ValueError):
        raise InputError(f"filter.metric returned {score!r}; return one number") from None
