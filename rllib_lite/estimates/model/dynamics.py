"""The dynamics of a log: whether a step ends the episode, and what comes next."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_lite.estimates.model.bagging import Bags, fit_in_rounds
from rllib_lite.estimates.model.columns import Columns
from rllib_lite.estimates.model.features import Features
from rllib_lite.estimates.steps import Steps
from rllib_lite.policies.ensemble import Ensemble, Prediction, Targets

_HIDDEN = (64, 64)
_LARGEST_NOISE = 5
"""In standard deviations. A larger residual is more likely the model's error than noise."""
_SMALLEST_PROBABILITY = 1e-12


class Outcome(NamedTuple):
    """What each member makes of some steps. Every field starts with [members, n]."""

    end_probabilities: Tensor
    next_obs: Tensor


@dataclass(frozen=True)
class Dynamics:
    """An ensemble, with all that turns a step into its inputs and its outputs into a step.

    Its numbers are the columns that are real numbers. Its flag is the end of
    the episode, for any reason but reaching the `horizon`.
    """

    features: Features
    columns: Columns
    horizon: int
    """The length of the longest logged episode."""
    ends_early: bool
    """Whether any logged episode is shorter. Only then is the time an input."""
    noise: Tensor
    """Rows of noise that logged steps had: a z-score for each number column, then a quantile for
    each choice. Drawing whole rows keeps the noise's shape, and how the columns vary together."""
    ensemble: Ensemble

    def step(self, obs: Tensor, actions: Tensor, time: Tensor, noise: Tensor | None) -> Outcome:
        """Predict steps, each [members, n, ...]. Without rows of `noise`, the likeliest outcome."""
        columns = self.columns
        obs_and_actions = torch.cat([obs, actions], -1)
        prediction = self.ensemble(self._inputs(obs_and_actions, time))
        next_obs = obs.clone()
        next_obs[..., columns.exact] = columns.by_formula(self.features(obs_and_actions))

        numbers = columns.number_base(obs) + prediction.means
        if noise is not None:
            numbers += prediction.stds * noise[..., : len(columns.numbers)]
        next_obs[..., columns.numbers] = numbers

        for index, choice in enumerate(columns.choices):
            results = choice.results(obs)
            probabilities = self._probabilities(prediction, index, results)
            if noise is None:
                option = probabilities.argmax(-1)
            else:
                option = option_at(probabilities, noise[..., len(columns.numbers) + index])
            next_obs[..., choice.columns] = results.take_along_dim(option[..., None, None], -2)[
                ..., 0, :
            ]

        end_probabilities = prediction.flag_logits[..., 0].sigmoid()
        if not self.ends_early:
            end_probabilities = torch.zeros_like(end_probabilities)
        return Outcome(end_probabilities, columns.limits.apply(next_obs))

    def _inputs(self, obs_and_actions: Tensor, time: Tensor) -> Tensor:
        more_columns = [clock(time, self.horizon)] if self.ends_early else []
        return self.features.as_inputs(obs_and_actions, *more_columns)

    def _probabilities(self, prediction: Prediction, index: int, results: Tensor) -> Tensor:
        """The probability of each option of a choice. One that passes a bound has next to none."""
        choice = self.columns.choices[index]
        limits = self.columns.limits
        log_probs = prediction.choice_log_probs[..., index, : len(choice.outcomes)]
        is_within = (results >= limits.low[choice.columns]) & (
            results <= limits.high[choice.columns]
        )
        weights = log_probs.double().exp().clamp(min=_SMALLEST_PROBABILITY)
        weights = torch.where(is_within.all(-1), weights, weights * _SMALLEST_PROBABILITY**2)
        return weights / weights.sum(-1, keepdim=True)

    def _targets(self, steps: Steps) -> Targets:
        columns = self.columns
        is_known = steps.has_next_obs[:, None]
        numbers = steps.next_obs[:, columns.numbers] - columns.number_base(steps.obs)
        numbers = torch.where(is_known, numbers, torch.nan)
        at_bound = columns.limits.at_bound(steps.next_obs)[:, columns.numbers]
        choices = torch.zeros(len(steps), len(columns.choices), dtype=torch.long)
        for index, choice in enumerate(columns.choices):
            choices[:, index] = choice.option_taken(steps.obs, steps.next_obs)

        # The last step of a piece, or one at the horizon, does not show what the episode would do.
        ends = steps.is_last.float()
        is_cut = steps.is_last & ~steps.is_final
        ends[is_cut | (steps.time + 1 >= self.horizon)] = torch.nan
        return Targets(
            numbers=numbers.float(),
            at_bound=at_bound,
            flags=ends[:, None],
            choices=torch.where(is_known, choices, -1),
        )

    def _noise_of(self, steps: Steps, targets: Targets, unseen: Tensor) -> Tensor:
        """The rows of `noise`, from the steps that each member has not learned from."""
        obs = steps.obs[unseen]
        obs_and_actions = torch.cat([obs, steps.actions[unseen]], -1)
        prediction = self.ensemble(self._inputs(obs_and_actions, steps.time[unseen]))
        targets = targets.at(unseen)

        z_scores = (targets.numbers - prediction.means) / prediction.stds
        # A number at a bound had some noise that would have taken it beyond.
        side = targets.at_bound
        tail = torch.special.ndtr(-side * z_scores) * torch.rand_like(z_scores)
        z_scores = torch.where(side == 0, z_scores, -side * torch.special.ndtri(tail))
        noise = [z_scores.nan_to_num().clamp(-_LARGEST_NOISE, _LARGEST_NOISE)]

        for index, choice in enumerate(self.columns.choices):
            probabilities = self._probabilities(prediction, index, choice.results(obs))
            taken = targets.choices[..., index, None].clamp(min=0)
            share = probabilities.gather(-1, taken)
            noise.append(
                probabilities.cumsum(-1).gather(-1, taken) - share * torch.rand_like(share)
            )
        rows = torch.cat(noise, -1)[steps.has_next_obs[unseen]].float()

        # As ranks the quantiles are exactly uniform, so each option keeps its probability.
        quantiles = rows[:, len(self.columns.numbers) :]
        quantiles[:] = (quantiles.argsort(0).argsort(0) + 0.5) / max(len(rows), 1)
        return rows if len(rows) else rows.new_zeros(1, rows.shape[1])


def fit_dynamics(
    steps: Steps, horizon: int, is_label: Sequence[bool], bags: Bags
) -> Generator[None, None, Dynamics]:
    """Fit the dynamics of `steps`, and yield after each round of updates.

    `is_label` says for each column of the observation and the action whether it names options.
    """
    obs_and_actions = torch.cat([steps.obs, steps.actions], 1)
    features = Features.of(obs_and_actions, is_label)
    # If every step is terminal, the next observations are never used, and any will do.
    usable = steps.has_next_obs if steps.has_next_obs.any() else ~steps.has_next_obs
    columns = Columns.of(features, obs_and_actions[usable], steps.next_obs[usable], is_label)
    ends_early = bool((steps.lengths[steps.is_whole] < horizon).any())
    ensemble = Ensemble(
        features.size + 1 if ends_early else features.size,
        bags.members,
        _HIDDEN,
        numbers=len(columns.numbers),
        flags=1,
        options=[len(choice.outcomes) for choice in columns.choices],
        has_linear_part=True,
    )
    dynamics = Dynamics(features, columns, horizon, ends_early, torch.zeros(0), ensemble)

    targets = dynamics._targets(steps)
    ensemble.standardise_targets(targets.numbers)
    yield from fit_in_rounds(ensemble, dynamics._inputs(obs_and_actions, steps.time), targets, bags)
    return replace(dynamics, noise=dynamics._noise_of(steps, targets, bags.unseen))


def clock(time: Tensor, horizon: int) -> Tensor:
    """A step's place in its episode as an input, which goes from -2 to 2."""
    return 4 * time / horizon - 2


def option_at(probabilities: Tensor, quantiles: Tensor) -> Tensor:
    """The option in whose share of the cumulative `probabilities` each of `quantiles` falls."""
    passed = (probabilities.cumsum(-1) < quantiles[..., None]).sum(-1)
    return passed.clamp(max=probabilities.shape[-1] - 1)
