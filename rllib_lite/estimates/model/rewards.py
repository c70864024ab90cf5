"""The rewards of a log, as a function of a step's observation, its action and its outcome.

A reward such as revenue is mostly bookkeeping of what changed in the step. Given that change it has
little noise, so it is learned more exactly, and a policy cannot be paid for what did not happen.
"""

from collections.abc import Generator
from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_lite.estimates.model.bagging import Bags, fit_in_rounds
from rllib_lite.estimates.model.features import Features
from rllib_lite.estimates.steps import Steps
from rllib_lite.policies.ensemble import Ensemble, Targets, mean_and_std

_HIDDEN = (64, 64)


@dataclass(frozen=True)
class Rewards:
    """An ensemble that predicts the mean reward. Noise would not change the mean return."""

    features: Features
    change_mean: Tensor
    change_std: Tensor
    ensemble: Ensemble

    def predict(self, obs: Tensor, actions: Tensor, next_obs: Tensor, is_final: Tensor) -> Tensor:
        """Each member's reward for its steps, [members, n].

        Where a step `is_final` in its episode, `next_obs` is not read. Many logs lack it there.
        """
        return self.ensemble(self.inputs(obs, actions, next_obs, is_final)).means[..., 0].double()

    def inputs(self, obs: Tensor, actions: Tensor, next_obs: Tensor, is_final: Tensor) -> Tensor:
        """The ensemble's inputs for those steps."""
        changes = (next_obs - obs - self.change_mean) / self.change_std
        changes = torch.where(is_final[..., None], 0, changes).float()
        inputs = self.features.as_inputs(torch.cat([obs, actions], -1), is_final)
        return torch.cat([inputs, changes], -1)


def fit_rewards(steps: Steps, features: Features, bags: Bags) -> Generator[None, None, Rewards]:
    """Fit the rewards of `steps`, and yield after each round of updates.

    `features` are those of an observation and an action side by side.
    """
    change_mean, change_std = mean_and_std((steps.next_obs - steps.obs)[~steps.is_final])
    input_size = features.size + 1 + len(change_mean)
    ensemble = Ensemble(input_size, bags.members, _HIDDEN, numbers=1, has_linear_part=True)
    rewards = Rewards(features, change_mean, change_std, ensemble)

    targets = Targets.of(numbers=steps.rewards[:, None].float())
    ensemble.standardise_targets(targets.numbers)
    inputs = rewards.inputs(steps.obs, steps.actions, steps.next_obs, steps.is_final)
    yield from fit_in_rounds(ensemble, inputs, targets, bags)
    return rewards
