"""Fitting an `Ensemble` to steps by Adam. The caller chooses the minibatches and when to stop."""

import torch
from torch import Tensor

from rllib_lite.algorithms.optimizer import FlatAdam
from rllib_lite.policies.ensemble import Ensemble, Targets

_PIECE = 2048
"""The most steps in one forward pass when a loss is only measured. It bounds the memory."""


class EnsembleFitter:
    """Trains `ensemble` in place, to predict each step's `targets` from its `inputs`.

    Methods take `steps`, which are indices of shape [members, n], so each member has its own.
    """

    def __init__(self, ensemble: Ensemble, inputs: Tensor, targets: Targets) -> None:
        self._ensemble = ensemble.requires_grad_()
        self._inputs = inputs
        self._targets = targets
        self._optimizer = FlatAdam(ensemble)
        self._kept = [parameter.detach().clone() for parameter in ensemble.parameters()]

    def update(self, steps: Tensor, learning_rate: float) -> None:
        """Take one step of Adam on a minibatch."""
        self._optimizer.zero_grad()
        inputs = self._inputs[steps]
        losses = self._ensemble.losses(inputs, self._targets.at(steps), for_gradient=True)
        losses.mean(1).sum().backward()
        self._optimizer.step(learning_rate)

    @torch.no_grad()
    def mean_losses(self, steps: Tensor) -> Tensor:
        """Each member's mean loss, [members]."""
        losses = [
            self._ensemble.losses(self._inputs[piece], self._targets.at(piece))
            for piece in steps.split(_PIECE, 1)
        ]
        return torch.cat(losses, 1).mean(1)

    @torch.no_grad()
    def keep(self, members: Tensor | slice = slice(None)) -> None:
        """Remember the present weights of `members`, by default of all, as their best."""
        for kept, parameter in zip(self._kept, self._ensemble.parameters(), strict=True):
            kept[members] = parameter[members]

    @torch.no_grad()
    def finish(self) -> None:
        """Give each member the weights that were last kept, and end the training."""
        for kept, parameter in zip(self._kept, self._ensemble.parameters(), strict=True):
            parameter.copy_(kept)
        self._ensemble.requires_grad_(False)
