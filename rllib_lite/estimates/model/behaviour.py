"""The behaviour in a log: how likely each action was, given the observation and the time.

Played in the dynamics, it must earn about the logged return, or the dynamics are not trusted. It
also tells which actions the log has hardly tried. Each entry of the action is a choice, among its
logged values or among bins of them, so a rule that sometimes acts at random is imitated as such.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.estimates.model.bagging import Bags, fit_in_rounds
from rllib_lite.estimates.model.dynamics import clock, option_at
from rllib_lite.estimates.model.features import Features
from rllib_lite.estimates.steps import Steps, spread_evenly
from rllib_lite.policies.ensemble import Ensemble, Targets

_MEMBERS = 2
_HIDDEN = (64, 64)
_BINS = 16
"""An entry with many values is cut into this many bins of equal width, and as many of equal
count."""
_NEAR = 0.05
"""Two values of an entry count as the same action within this share of its logged range."""


@dataclass(frozen=True)
class Entry:
    """The options of one entry of the action."""

    values: Tensor
    """The mean of the logged values in each option's bin, in ascending order."""
    reach: float
    """How far from an option's value an action counts as the same."""

    def is_near(self, actions: Tensor) -> Tensor:
        """For each of `actions` and each option, whether the two count as the same."""
        return (actions[..., None] - self.values).abs() <= self.reach


@dataclass(frozen=True)
class Behaviour:
    """An imitation of the logging policy, or of the mixture of policies that made the log."""

    features: Features
    entries: tuple[Entry, ...]
    horizon: int
    ensemble: Ensemble

    def probabilities(self, obs: Tensor, time: Tensor) -> list[Tensor]:
        """For each entry, the probability of each of its options, [n, options]."""
        inputs = self.features.as_inputs(obs, clock(time, self.horizon))
        mean = self.ensemble(inputs).choice_log_probs.exp().mean(0)
        return [mean[:, index, : len(entry.values)] for index, entry in enumerate(self.entries)]

    def sample(self, obs: Tensor, time: Tensor, rng: torch.Generator) -> Tensor:
        """Draw an action for each observation, [n, entries]."""
        actions = []
        for entry, probabilities in zip(self.entries, self.probabilities(obs, time), strict=True):
            options = option_at(probabilities, torch.rand(len(obs), generator=rng))
            actions.append(entry.values[options])
        return torch.stack(actions, 1)

    def familiarity(self, obs: Tensor, time: Tensor, actions: Tensor) -> Tensor:
        """How likely the log was to take each of `actions`, where acting at random would give 1.

        Of an action's entries, the least likely counts.
        """
        ratios = []
        for index, probabilities in enumerate(self.probabilities(obs, time)):
            entry = self.entries[index]
            probability = (probabilities * entry.is_near(actions[:, index])).sum(1)
            at_random = 2 * _NEAR if entry.reach else 1 / len(entry.values)
            ratios.append(probability / at_random)
        return torch.stack(ratios).amin(0)

    def is_never_taken(self, actions: Tensor) -> Tensor:
        """For each of `actions`, whether it is an option or a size that is nowhere in the log."""
        is_new = torch.zeros(actions.shape[:-1], dtype=torch.bool)
        for entry, values in zip(self.entries, actions.unbind(-1), strict=True):
            if entry.reach:
                is_new |= values < entry.values[0] - entry.reach
                is_new |= values > entry.values[-1] + entry.reach
            else:
                is_new |= ~entry.is_near(values).any(-1)
        return is_new

    def variety(self, obs: Tensor, time: Tensor, actions: Tensor) -> float:
        """The share of logged steps whose action is not the likeliest one on their observation."""
        is_usual = torch.ones(len(obs), dtype=torch.bool)
        for index, probabilities in enumerate(self.probabilities(obs, time)):
            is_near = self.entries[index].is_near(actions[:, index])
            is_usual &= is_near.gather(1, probabilities.argmax(1, keepdim=True))[:, 0]
        return 1 - float(is_usual.double().mean())


def fit_behaviour(
    steps: Steps, horizon: int, is_label: Sequence[bool], rng: torch.Generator
) -> Generator[None, None, Behaviour]:
    """Fit the behaviour in `steps`, and yield after each round of updates.

    `is_label` says for each column of the observation and the action whether it names options.
    """
    obs_size = steps.obs.shape[1]
    features = Features.of(steps.obs, is_label[:obs_size])
    entries = []
    options_taken = []
    for actions, names_options in zip(steps.actions.T, is_label[obs_size:], strict=True):
        entry, taken = _options_of(actions.contiguous(), names_options)
        entries.append(entry)
        options_taken.append(taken)

    options = [len(entry.values) for entry in entries]
    ensemble = Ensemble(features.size + 1, _MEMBERS, _HIDDEN, options=options, is_stochastic=False)
    targets = Targets.of(choices=torch.stack(options_taken, 1))
    inputs = features.as_inputs(steps.obs, clock(steps.time, horizon))
    yield from fit_in_rounds(ensemble, inputs, targets, Bags(steps.episode, _MEMBERS, rng))
    return Behaviour(features, tuple(entries), horizon, ensemble)


def _options_of(actions: Tensor, is_label: bool) -> tuple[Entry, Tensor]:
    """The options of one entry's logged `actions`, and the index of each action's option."""
    values, taken = actions.unique(return_inverse=True)
    if is_label:
        return Entry(values, reach=0), taken
    lowest = values[0]
    highest = values[-1]
    if len(values) > 2 * _BINS:
        shares = torch.linspace(0, 1, _BINS + 1, dtype=actions.dtype)
        by_width = lowest + shares * (highest - lowest)
        by_count = actions[spread_evenly(len(actions), 100_000)].quantile(shares)
        # The last edge gives the highest value a bin of its own, as the first does the lowest.
        edges = torch.cat([by_width, by_count, values[-2:-1]]).unique()
        _, taken, counts = torch.bucketize(actions, edges).unique(
            return_inverse=True, return_counts=True
        )
        values = taken.bincount(actions) / counts
    return Entry(values, reach=float(_NEAR * (highest - lowest))), taken
