"""`LogModel`: all that is learned from a log, and all of the log that an estimate needs."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rllib_lite.estimates.model.bagging import ROUNDS, Bags
from rllib_lite.estimates.model.behaviour import Behaviour, fit_behaviour
from rllib_lite.estimates.model.dynamics import Dynamics, fit_dynamics
from rllib_lite.estimates.model.rewards import Rewards, fit_rewards
from rllib_lite.estimates.steps import Steps, spread_evenly

FIT_ROUNDS = 3 * ROUNDS
"""How often `fit_log_model` yields."""
_MEMBERS = 8
_MOST_STARTS = 2048
_MOST_STEPS_FROM_STARTS = 100_000
_HELD_OUT_STEPS = 4096
_REFERENCE_STEPS = 16_384
_COVERED_SHARE = 0.99
"""A step is far from the log if it is further away than this share of the held-out steps are."""
_LEAST_RADIUS = 0.01
_LEAST_FAMILIARITY = 0.02
"""An action is untried if the log takes it less often than this, compared with random actions."""
_UNLIKELY = 0.01


@dataclass(frozen=True)
class HeldOut:
    """Parts of the held-out episodes, which neither the models nor the policy have learned from."""

    starts: Tensor
    """The first observation of whole episodes."""
    returns: Tensor
    """What the log earned from each of `starts`."""
    obs: Tensor
    """This and the fields below are a sample of the held-out steps."""
    actions: Tensor
    time: Tensor
    rewards: Tensor
    next_obs: Tensor
    is_final: Tensor

    @classmethod
    def of(cls, steps: Steps, mean_length: float) -> Self:
        """Take the parts from the held-out `steps`."""
        whole = steps.is_whole.nonzero()[:, 0]
        most = min(max(int(_MOST_STEPS_FROM_STARTS / mean_length), 100), _MOST_STARTS)
        episodes = whole[spread_evenly(len(whole), most)]
        sample = spread_evenly(len(steps), _HELD_OUT_STEPS)
        return cls(
            starts=steps.obs[steps.time == 0][episodes],
            returns=steps.returns[episodes],
            obs=steps.obs[sample],
            actions=steps.actions[sample],
            time=steps.time[sample],
            rewards=steps.rewards[sample],
            next_obs=steps.next_obs[sample],
            is_final=steps.is_final[sample],
        )


@dataclass(frozen=True)
class LogModel:
    """The models of a log, with the steps that tell what it covers."""

    dynamics: Dynamics
    rewards: Rewards
    behaviour: Behaviour
    held_out: HeldOut
    reference: Tensor
    """A sample of the steps that were learned from: observation and action, standardised."""
    radius: float
    """The distance from the nearest of `reference` beyond which a step is far from the log."""
    mean_length: float
    has_time_limit: bool
    """Whether the longest episodes seem to end because of their length."""

    def is_far(self, obs: Tensor, actions: Tensor) -> Tensor:
        """For each step, whether the log has none like it."""
        points = _points(self.dynamics, obs, actions)
        return _distances(points, self.reference) > self.radius

    def is_untried(self, obs: Tensor, actions: Tensor, time: Tensor) -> Tensor:
        """For each step, whether the log hardly ever takes its action on such an observation."""
        return self.behaviour.familiarity(obs, time, actions) < _LEAST_FAMILIARITY


def fit_log_model(
    training: Steps, held_out: Steps, is_label: Sequence[bool], rng: torch.Generator
) -> Generator[None, None, LogModel]:
    """Fit the models to the `training` steps, and yield `FIT_ROUNDS` times on the way.

    `is_label` says for each column of the observation and the action whether it names options.
    """
    lengths = torch.cat([steps.lengths[steps.is_whole] for steps in (training, held_out)])
    horizon = int(lengths.max())
    mean_length = float(lengths.double().mean())
    # A member of the dynamics and the same member of the rewards learn from the same episodes.
    bags = Bags(training.episode, _MEMBERS, rng)
    dynamics = yield from fit_dynamics(training, horizon, is_label, bags)
    rewards = yield from fit_rewards(training, dynamics.features, bags)
    behaviour = yield from fit_behaviour(training, horizon, is_label, rng)

    parts = HeldOut.of(held_out, mean_length)
    sample = spread_evenly(len(training), _REFERENCE_STEPS)
    reference = _points(dynamics, training.obs[sample], training.actions[sample])
    distances = _distances(_points(dynamics, parts.obs, parts.actions), reference)
    return LogModel(
        dynamics=dynamics,
        rewards=rewards,
        behaviour=behaviour,
        held_out=parts,
        reference=reference,
        radius=max(float(distances.quantile(_COVERED_SHARE)), _LEAST_RADIUS),
        mean_length=mean_length,
        has_time_limit=shows_a_time_limit(lengths),
    )


def shows_a_time_limit(lengths: Tensor) -> bool:
    """Whether more episodes share the longest of `lengths` than chance would give.

    By chance, each would end there about as often as episodes end in the steps just before.
    """
    horizon = int(lengths.max())
    at_horizon = int((lengths == horizon).sum())
    window = min(max(horizon // 10, 5), horizon - 1)
    steps_in_window = (lengths - (horizon - 1 - window)).clamp(0, window)
    ends_in_window = int((steps_in_window > 0).sum()) - at_horizon if window else 0
    end_probability = (ends_in_window + 1) / (int(steps_in_window.sum()) + 2)
    return end_probability ** (at_horizon - 1) < _UNLIKELY


def _points(dynamics: Dynamics, obs: Tensor, actions: Tensor) -> Tensor:
    return dynamics.features.standardised(torch.cat([obs, actions], 1)).float()


def _distances(points: Tensor, reference: Tensor) -> Tensor:
    """The distance of each of `points` from the nearest of `reference`."""
    return torch.cat([torch.cdist(part, reference).amin(1) for part in points.split(512)])
