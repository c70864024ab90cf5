"""Fitting each member of an ensemble to a bootstrap sample of the logged episodes.

The members then differ about as much as models of different logs would, and the episodes that a
member did not draw tell it which of its weights to keep.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rllib_lite.algorithms.fitting import EnsembleFitter
from rllib_lite.estimates.steps import spread_evenly
from rllib_lite.policies.ensemble import Ensemble, Targets

ROUNDS = 20
"""A fit has this many rounds of updates. The validation loss is measured after each."""
_MINIBATCH_SIZE = 256
_EPOCHS = 60
_UPDATES_RANGE = (400, 4000)
_LEARNING_RATE = 5e-3
_VALIDATION_STEPS = 4096
_STEPS_FOR_LINEAR_PART = 50_000


class Bags:
    """For each member, the logged steps that it learns from, and those that it never sees.

    Args:
        episode: The index of each step's episode. There must be two episodes or more.
        members: The number of members.
        rng: Draws the episodes and the minibatches.
    """

    def __init__(self, episode: Tensor, members: int, rng: torch.Generator) -> None:
        self.members = members
        self._rng = rng
        episodes = int(episode.max()) + 1
        self._drawn: list[Tensor] = []
        unseen = []
        for _ in range(members):
            # Drawing one episode less makes sure that some episode is left for validation.
            draws = torch.randint(episodes, (episodes - 1,), generator=rng)
            counts = draws.bincount(minlength=episodes)[episode]
            self._drawn.append(torch.arange(len(episode)).repeat_interleave(counts))
            unseen.append(self._draw((counts == 0).nonzero()[:, 0], _VALIDATION_STEPS))
        self.unseen = torch.stack(unseen)
        """Random steps that each member does not learn from, [members, n]."""

    def minibatches(self, count: int) -> Tensor:
        """The steps of so many minibatches, [count, members, size]."""
        by_member = [self._draw(steps, count * _MINIBATCH_SIZE) for steps in self._drawn]
        return torch.stack(by_member).unflatten(1, (count, -1)).transpose(0, 1)

    def sample(self, member: int, most: int) -> Tensor:
        """The steps that `member` learns from, or `most` of them."""
        drawn = self._drawn[member]
        return drawn[spread_evenly(len(drawn), most)]

    def _draw(self, steps: Tensor, count: int) -> Tensor:
        return steps[torch.randint(len(steps), (count,), generator=self._rng)]


def fit_in_rounds(
    ensemble: Ensemble, inputs: Tensor, targets: Targets, bags: Bags
) -> Iterator[None]:
    """Fit `ensemble`, and yield after each of the `ROUNDS`.

    Each member ends with the weights that had its lowest validation loss.
    """
    fewest, most = _UPDATES_RANGE
    updates = min(max(_EPOCHS * len(inputs) // _MINIBATCH_SIZE, fewest), most)
    updates_per_round = updates // ROUNDS
    if ensemble.linear_part is not None:
        for member in range(bags.members):
            steps = bags.sample(member, _STEPS_FOR_LINEAR_PART)
            ensemble.fit_linear_part(member, inputs[steps], targets.at(steps))
    fitter = EnsembleFitter(ensemble, inputs, targets)
    best_losses = fitter.mean_losses(bags.unseen)
    for round_number in range(ROUNDS):
        for index, steps in enumerate(bags.minibatches(updates_per_round)):
            share_done = (round_number + index / updates_per_round) / ROUNDS
            fitter.update(steps, _LEARNING_RATE * (1 + math.cos(math.pi * share_done)) / 2)
        losses = fitter.mean_losses(bags.unseen)
        has_improved = losses < best_losses
        fitter.keep(has_improved)
        best_losses = torch.where(has_improved, losses, best_losses)
        yield
    fitter.finish()
