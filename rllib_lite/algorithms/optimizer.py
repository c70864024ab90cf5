"""Adam over one flat vector of parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from rllib_lite.kernels.layout import LINE, padded

BETAS, EPSILON = (0.9, 0.999), 1e-5
Places = dict[Tensor, tuple[tuple[int, ...], int]]
"""For each parameter, its strides in a vector and the position of its first entry."""


class FlatAdam:
    """Makes the module's parameters and gradients views into two vectors.

    Zeroing, clipping, summing over learners and stepping are then one operation each. For a
    small network that is most of the cost of an optimiser.

    `places` are for the parameters that lie in a form of their own, in the first `size` entries.
    """

    def __init__(self, module: nn.Module, places: Places | None = None, size: int = 0) -> None:
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._places = dict(places or {})
        for parameter in self._parameters.values():
            if parameter not in self._places:
                self._places[parameter] = torch.empty(parameter.shape, device="meta").stride(), size
                size += parameter.numel()
        self.weights = parameter.new_zeros(padded(size, LINE) if places else size)
        self.gradient = torch.zeros_like(self.weights)
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.weights.grad = self.gradient
        self.param_groups: list[dict[str, Any]] = [{"params": [self.weights]}]
        self._steps = self.weights.new_zeros(())
        weights, gradients = self._by_name(self.weights), self._by_name(self.gradient)
        for name, parameter in self._parameters.items():
            parameter.data, parameter.grad = weights[name].copy_(parameter.data), gradients[name]
        self._state = {
            "steps": self._steps,
            **{f"mean.{name}": view for name, view in self._by_name(self._mean).items()},
            **{f"square.{name}": view for name, view in self._by_name(self._square).items()},
        }

    @property
    def vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weights and their two moments, for a back end that takes the steps itself."""
        return self.weights, self._mean, self._square

    @property
    def steps_taken(self) -> int:
        return int(self._steps)

    @steps_taken.setter
    def steps_taken(self, count: int) -> None:
        self._steps.fill_(count)

    def zero_grad(self) -> None:
        self.gradient.zero_()

    def step(self, learning_rate: float) -> None:
        adam(
            [self.weights],
            [self.gradient],
            [self._mean],
            [self._square],
            [],
            [self._steps],
            fused=True,
            lr=learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=0.0,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the moments by parameter name, so that the format outlives the flat layout."""
        return self._state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, view in self._state.items():
            view.copy_(state[name])

    def _by_name(self, vector: Tensor) -> dict[str, Tensor]:
        each = self._parameters.items()
        return {name: vector.as_strided(p.shape, *self._places[p]) for name, p in each}
